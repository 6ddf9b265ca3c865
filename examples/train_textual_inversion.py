"""Learn one new token on a Stable Diffusion 1.x pipeline, leaving every other token as it is."""

import common
import torch
from diffusers import StableDiffusionPipeline
from safetensors.torch import save_file
from tqdm.auto import trange

from placement import Placer

TOKEN = "<style>"


def main(argv=None):
    parser = common.parser(__doc__, "textual-inversion")
    args = common.parse(parser, argv)
    pipe = StableDiffusionPipeline.from_pretrained(args.model, safety_checker=None)
    pipe.tokenizer.add_tokens(TOKEN)
    pipe.text_encoder.resize_token_embeddings(len(pipe.tokenizer), mean_resizing=False)
    token = pipe.tokenizer.convert_tokens_to_ids(TOKEN)

    plan = common.load_plan("sd15-textual-inversion", args)
    placer = Placer(pipe, plan, token_ids={"text_encoder": [token]})
    with placer.phase("cache_latents"):
        data = [
            (f"{TOKEN} {caption}", common.encode_image(pipe.vae, image, args))
            for caption, image in common.examples(args)
        ]

    placer.apply("train")
    optimizer = torch.optim.AdamW(placer.trainable_parameters(), lr=args.learning_rate)
    placer.attach(optimizer)  # This is what keeps weight decay off the other rows.
    noising = common.Noising(pipe, args)
    for step in trange(1, args.steps + 1, desc="training"):
        caption, latents = data[step % len(data)]
        ids = pipe.tokenizer(caption, padding="max_length", truncation=True, return_tensors="pt")
        noisy, timestep, target = noising(latents)
        with common.autocast(args):
            text = pipe.text_encoder(ids.input_ids.to(args.device)).last_hidden_state
            prediction = pipe.unet(noisy, timestep, text).sample
        torch.nn.functional.mse_loss(prediction.float(), target).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == args.steps // 2:
            with placer.phase("sample"):
                common.save_sample(pipe, caption, args, step)

    placer.apply("unload")
    row = pipe.text_encoder.get_input_embeddings().weight[token].detach().clone()
    save_file({TOKEN: row}, args.output / "learned_embeds.safetensors")
    print(f"Saved the embedding and a sample in {args.output}")


if __name__ == "__main__":
    main()
