"""What every example needs and none is about: arguments, images and the diffusion loss."""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import tiny_pipelines
import torch
from diffusers import DDPMScheduler
from PIL import Image, ImageDraw, ImageOps

from placement import Plan

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def parser(doc, name, tiny="sd"):
    found = argparse.ArgumentParser(description=doc.partition("\n")[0])
    found.set_defaults(tiny=tiny)
    add = found.add_argument
    add("--model", help="a diffusers folder or hub id (default: a tiny random pipeline)")
    add("--images", type=Path, help="images, each with a .txt caption (default: drawn shapes)")
    add("--output", type=Path, default=Path("output", name))
    add("--resolution", type=resolution, help="default: 512, or 32 for the tiny pipeline")
    add("--text-tokens", type=positive, help="per caption, where the model lets you choose")
    add("--steps", type=positive, default=20)
    add("--sample-steps", type=positive, default=8)
    add("--learning-rate", type=float, default=1e-4)
    add("--device", type=device, default="auto")
    add("--precision", choices=("bf16", "fp32"), help="default: bf16 on an accelerator")
    return found


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def resolution(text):
    if positive(text) % 16:
        raise argparse.ArgumentTypeError("must be a multiple of 16")
    return int(text)


def device(text):
    if text == "auto":
        text = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    try:
        return torch.device(text)
    except RuntimeError:
        raise argparse.ArgumentTypeError("must be auto, cpu, or a device such as cuda:0") from None


def parse(found, argv):
    """Fill in the defaults that depend on each other and on the machine."""
    args = found.parse_args(argv)
    args.output.mkdir(parents=True, exist_ok=True)
    args.resolution = args.resolution or (512 if args.model else 32)
    if args.model is None:
        args.model = str(args.output / (f"tiny-model-{RANK}" if RANK else "tiny-model"))
        args.text_tokens = args.text_tokens or 16
        tiny_pipelines.BY_NAME[args.tiny]().save_pretrained(args.model)
    args.precision = args.precision or ("fp32" if args.device.type == "cpu" else "bf16")
    args.dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    return args


def load_plan(preset, args, dtypes=(), workload=(), **overrides):
    workload = {
        **dict(workload),
        "apply": True,
        "resolution": args.resolution,
        "frames": 1,
        "text_tokens": args.text_tokens,
        "autocast": "none" if args.precision == "fp32" else "bf16",
    }
    dtypes = {"frozen": args.precision, **dict(dtypes)}
    overrides = {"model": args.model, **overrides}
    return Plan.load(preset, device=args.device, dtypes=dtypes, workload=workload, **overrides)


def autocast(args):
    return torch.autocast(args.device.type, torch.bfloat16, enabled=args.precision == "bf16")


def examples(args):
    """Pairs of a caption and an image, as a batch of one in [-1, 1]."""
    for caption, image in _read(args.images) if args.images else _drawn():
        image = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (args.resolution,) * 2)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].contiguous()
        yield caption, pixels / 127.5 - 1


def _read(folder):
    suffixes = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
    files = sorted(
        file for file in folder.expanduser().glob("*") if file.suffix.lower() in suffixes
    )
    if not files:
        sys.exit(f"{folder}: holds no image ({', '.join(suffixes)}).")
    for file in files:
        try:
            caption = file.with_suffix(".txt").read_text(encoding="utf-8-sig").strip()
            yield caption, Image.open(file)
        except (OSError, UnicodeError) as error:
            sys.exit(f"{file}: needs to be an image with a UTF-8 .txt caption beside it: {error}")


def _drawn():
    for colour in ("red", "blue"):
        for shape in ("ellipse", "rectangle"):
            image = Image.new("RGB", (64, 64), "white")
            getattr(ImageDraw.Draw(image), shape)((12, 18, 52, 46), fill=colour)
            yield f"a {colour} {shape}", image


def encode_image(vae, pixels, args):
    latents = vae.encode(pixels.to(args.device, vae.dtype)).latent_dist.mode()
    return ((latents - (vae.config.shift_factor or 0)) * vae.config.scaling_factor).float().cpu()


class Noising:
    """Draws noise and timesteps on the host, so that a run is the same on every device."""

    def __init__(self, pipe, args):
        self.scheduler = DDPMScheduler.from_config(pipe.scheduler.config)
        self.generator = torch.Generator().manual_seed(0)
        self.device = args.device

    def __call__(self, latents):
        """The noisy latents, the timestep, and what the model should predict."""
        config = self.scheduler.config
        noise = torch.randn(latents.shape, generator=self.generator)
        step = torch.randint(config.num_train_timesteps, (1,), generator=self.generator)
        noisy = self.scheduler.add_noise(latents, noise, step)
        if config.prediction_type == "v_prediction":
            noise = self.scheduler.get_velocity(latents, noise, step)
        return noisy.to(self.device), step.to(self.device), noise.to(self.device)


def save_sample(pipe, prompt, args, step, **options):
    size = {"height": args.resolution, "width": args.resolution}
    generator = torch.Generator().manual_seed(0)
    pipe.set_progress_bar_config(leave=False, desc="sampling")
    with autocast(args):
        result = pipe(
            prompt, num_inference_steps=args.sample_steps, generator=generator, **size, **options
        )
    image = result.frames[0][0] if hasattr(result, "frames") else result.images[0]
    if RANK == 0:
        image.save(args.output / f"sample-{step}.png")
