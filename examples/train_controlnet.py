"""Train a ControlNet that colours grey images, against a frozen Stable Diffusion 1.x UNet."""

import common
import torch
from diffusers import ControlNetModel, StableDiffusionControlNetPipeline, StableDiffusionPipeline
from tqdm.auto import trange

from placement import Placer


def main(argv=None):
    args = common.parse(common.parser(__doc__, "controlnet"), argv)
    base = StableDiffusionPipeline.from_pretrained(args.model, safety_checker=None)
    # The image is halved once per level of the VAE, to arrive at the size of the latents.
    levels = (16, 32, 96, 256)[: len(base.vae.config.block_out_channels)]
    controlnet = ControlNetModel.from_unet(base.unet, conditioning_embedding_out_channels=levels)
    pipe = StableDiffusionControlNetPipeline(
        **base.components, controlnet=controlnet, requires_safety_checker=False
    )

    placer = Placer(pipe, common.load_plan("sdxl-controlnet", args))
    captions, images = zip(*common.examples(args), strict=True)
    greys = [(image.mean(1, keepdim=True).repeat(1, 3, 1, 1) + 1) / 2 for image in images]
    with placer.phase("cache_latents"):
        latents = [common.encode_image(pipe.vae, image, args) for image in images]
    with placer.phase("cache_text"):
        texts = [
            pipe.encode_prompt(caption, args.device, 1, False)[0].cpu() for caption in captions
        ]

    placer.apply("train")
    optimizer = torch.optim.AdamW(placer.trainable_parameters(), lr=args.learning_rate)
    placer.attach(optimizer)
    noising = common.Noising(pipe, args)
    for step in trange(1, args.steps + 1, desc="training"):
        index = step % len(latents)
        noisy, timestep, target = noising(latents[index])
        text, grey = texts[index].to(args.device), greys[index].to(args.device)
        with common.autocast(args):
            down, middle = controlnet(noisy, timestep, text, grey, return_dict=False)
            prediction = pipe.unet(
                noisy,
                timestep,
                text,
                down_block_additional_residuals=down,
                mid_block_additional_residual=middle,
            ).sample
        torch.nn.functional.mse_loss(prediction.float(), target).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == args.steps // 2:
            with placer.phase("sample"):
                common.save_sample(pipe, captions[0], args, step, image=greys[0])

    placer.apply("unload")
    controlnet.save_pretrained(args.output / "controlnet")
    print(f"Saved the ControlNet and a sample in {args.output}")


if __name__ == "__main__":
    main()
