"""Train a LoRA on a Stable Diffusion 1.x, 2.x or XL pipeline.

python examples/train_lora.py                    # a tiny pipeline, on any machine
python examples/train_lora.py --model FOLDER_OR_ID --images FOLDER --steps 1000 --release
"""

import sys

import common
import tiny_pipelines
import torch
from diffusers import DiffusionPipeline
from peft import LoraConfig, get_peft_model_state_dict
from tqdm.auto import trange

from placement import PlacementError, Placer


def add_lora(unet):
    torch.manual_seed(0)
    unet.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=common.ATTENTION))
    unet.enable_gradient_checkpointing()


def load(args):
    """The usual way: the whole pipeline in RAM, then a Placer over it."""
    pipe = DiffusionPipeline.from_pretrained(args.model, dtype=args.dtype)
    require_unet(pipe.components)
    add_lora(pipe.unet)
    return pipe, Placer(pipe, common.load_plan("sd15-lora", args), log=args.output / "memory.jsonl")


def load_lazily(args):
    """Each component is read when first needed, and the encoders leave RAM after use."""
    phases = {"train": {"text_encoder": {"device": "released"}}}
    plan = common.load_plan("sd15-lora", args, phases=phases)
    log = args.output / "memory.jsonl"
    placer = Placer.from_pretrained(args.model, plan, prepare={"unet": add_lora}, log=log)
    return DiffusionPipeline.from_pretrained(args.model, **placer.components), placer


def require_unet(components):
    if "unet" not in components:
        sys.exit(
            "This example trains UNet pipelines. For FLUX, see examples/train_flux_streamed.py."
        )


def encode_caption(pipe, caption, args):
    options = {"num_images_per_prompt": 1, "do_classifier_free_guidance": False}
    encoded = pipe.encode_prompt(prompt=caption, device=args.device, **options)
    return encoded[0].cpu(), encoded[2].cpu() if len(encoded) == 4 else None


def conditions(text, pooled, args):
    found = {"encoder_hidden_states": text.to(args.device)}
    if pooled is not None:  # SDXL also takes the pooled text, the image's size and its crop.
        size = [args.resolution] * 2
        time_ids = torch.tensor([[*size, 0, 0, *size]], device=args.device)
        found["added_cond_kwargs"] = {"text_embeds": pooled.to(args.device), "time_ids": time_ids}
    return found


def main(argv=None):
    parser = common.parser(__doc__, "lora")
    parser.add_argument("--release", action="store_true", help="load lazily; free the encoders")
    args = common.parse(parser, argv, tiny_pipelines.stable_diffusion)
    captions = [caption for caption, _ in common.examples(args)]
    pipe, placer = (load_lazily if args.release else load)(args)
    if getattr(pipe, "safety_checker", None) is not None:
        # No phase places it, and it cannot run on the host beside a pipeline on a device.
        pipe.safety_checker = placer.components["safety_checker"] = None

    with placer.phase("cache_latents"):
        latents = [common.encode_image(pipe.vae, image, args) for _, image in common.examples(args)]
    with placer.phase("cache_text"):
        texts = [encode_caption(pipe, caption, args) for caption in captions]

    placer.apply("train")
    optimizer = torch.optim.AdamW(placer.trainable_parameters(), lr=args.learning_rate)
    placer.attach(optimizer)
    noising = common.Noising(pipe, args)
    for step in (progress := trange(1, args.steps + 1, desc="training")):
        noisy, timestep, target = noising(latents[step % len(latents)])
        with common.autocast(args):
            prediction = pipe.unet(noisy, timestep, **conditions(*texts[step % len(texts)], args))
        loss = torch.nn.functional.mse_loss(prediction.sample.float(), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.4f}")
        if step in (args.steps // 2, args.steps):
            with placer.phase("sample"):
                common.save_sample(pipe, captions[0], args, step)

    for finding in placer.check():
        print(finding)
    placer.apply("unload")
    pipe.save_lora_weights(args.output, unet_lora_layers=get_peft_model_state_dict(pipe.unet))
    print(f"Saved the LoRA, samples and a memory log in {args.output}")


if __name__ == "__main__":
    try:
        main()
    except (PlacementError, OSError) as error:
        sys.exit(str(error))
