"""Teach a trained model, google/ddpm-cifar10-32, to draw other images. No line is about memory.

python examples/train_ddpm.py                    # a LoRA, on shapes that it draws itself
python examples/train_ddpm.py --images FOLDER --steps 1000 --full --budget 2GB

It prints the loss on held-out images before and after, and writes samples from both moments.
"""

import argparse
import logging
import random
import sys
from pathlib import Path

import common
import numpy as np
import torch
from diffusers import DDIMScheduler, DDPMPipeline
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model
from PIL import Image, ImageDraw, ImageOps
from safetensors.torch import save_file
from tqdm.auto import trange

import placement

# This UNet has few attention layers, so the LoRA is on its convolutions too.
TARGETS = [*common.ATTENTION, "conv1", "conv2", "conv_shortcut"]
RANK = 8
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
COLOURS = ("crimson", "royalblue", "forestgreen", "orange")
COLUMNS, ZOOM = 4, 3


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--model", default="google/ddpm-cifar10-32", help="a DDPM's folder or hub id")
    add("--images", type=Path, help="a folder of two or more images (default: drawn shapes)")
    add("--output", type=Path, default=Path("output", "ddpm"))
    add("--full", action="store_true", help="train every weight, and no LoRA")
    add("--budget", help="the card's memory, such as 2GB (default: all of it)")
    add("--device", type=common.device, default="auto")
    add("--steps", type=common.positive, default=100)
    add("--batch-size", type=common.positive, default=4)
    add("--learning-rate", type=float, help="default: 2e-3, or 1e-4 with --full")
    add("--held-out", type=common.positive, default=16, help="at most; they are not trained on")
    add("--samples", type=common.positive, default=8)
    add("--sample-steps", type=common.positive, default=20)
    args = parser.parse_args(argv)
    args.learning_rate = args.learning_rate or (1e-4 if args.full else 2e-3)
    return args


def add_lora(unet):
    torch.manual_seed(0)
    inject_adapter_in_model(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=TARGETS), unet)


def drawn_images(count=256):
    """One disc or square each, on white."""
    draws = random.Random(0)
    for _ in range(count):
        side = draws.randint(56, 88)
        left, top = draws.randint(8, 120 - side), draws.randint(8, 120 - side)
        image = Image.new("RGB", (128, 128), "white")
        canvas = ImageDraw.Draw(image)
        shape = draws.choice([canvas.ellipse, canvas.rectangle])
        shape((left, top, left + side, top + side), fill=draws.choice(COLOURS))
        yield image


def images_in(folder):
    files = sorted(f for f in folder.expanduser().glob("*") if f.suffix.lower() in SUFFIXES)
    if len(files) < 2:
        sys.exit(f"{folder}: needs two or more images ({', '.join(SUFFIXES)}), as one is held out.")
    random.Random(0).shuffle(files)
    for file in files:
        with Image.open(file) as image:
            yield ImageOps.exif_transpose(image).convert("RGB")


def as_batch(images, side):
    """In [-1, 1]."""
    pixels = np.stack([np.array(ImageOps.fit(image, (side, side))) for image in images])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def errors_of(unet, scheduler, images, timesteps, generator, device):
    """Each image's mean squared error. Noise is drawn on the host, to be the same on any device."""
    noise = torch.randn(images.shape, generator=generator)
    noisy = scheduler.add_noise(images, noise, timesteps)
    predicted = unet(noisy.to(device), timesteps.to(device)).sample
    return (predicted - noise.to(device)).square().mean((1, 2, 3))


def held_out_loss(unet, scheduler, images, args):
    """Every call has the same noise, and the same timesteps, which are spread evenly."""
    generator = torch.Generator().manual_seed(0)
    timesteps = ((torch.arange(len(images)) + 0.5) * len(scheduler) / len(images)).long()
    total = 0.0
    for batch in torch.arange(len(images)).split(args.batch_size):
        errors = errors_of(unet, scheduler, images[batch], timesteps[batch], generator, args.device)
        total += errors.sum().item()
    return total / len(images)


def sample(unet, scheduler, args):
    """A grid of images. Every call starts from the same noise."""
    side = unet.config.sample_size
    generator = torch.Generator().manual_seed(0)
    scheduler.set_timesteps(args.sample_steps)
    columns, cell = min(COLUMNS, args.samples), side * ZOOM + 2
    grid = Image.new("RGB", (columns * cell, -(-args.samples // columns) * cell), "grey")
    for index in trange(args.samples, desc="sampling", leave=False):
        x = torch.randn(1, 3, side, side, generator=generator)
        for timestep in scheduler.timesteps:
            noise = unet(x.to(args.device), timestep.to(args.device)).sample.cpu()
            x = scheduler.step(noise, timestep, x, eta=1.0, generator=generator).prev_sample
        pixels = ((x[0].permute(1, 2, 0).clamp(-1, 1) + 1) * 127.5).round().byte().numpy()
        image = Image.fromarray(pixels).resize((side * ZOOM,) * 2, Image.Resampling.NEAREST)
        grid.paste(image, (index % columns * cell + 1, index // columns * cell + 1))
    return grid


def side_by_side(grids):
    width, height = grids["before"].size
    picture = Image.new("RGB", (2 * width + 16, height + 20), "white")
    for index, (title, grid) in enumerate(grids.items()):
        left = index * (width + 16)
        ImageDraw.Draw(picture).text((left + 2, 2), title, fill="black", font_size=14)
        picture.paste(grid, (left, 20))
    return picture


def main(argv=None):
    args = parse(argv)
    args.output.mkdir(parents=True, exist_ok=True)
    plan = placement.Plan.from_dict(
        {
            "model": args.model,
            "device": str(args.device),
            "flags": {"train_unet": True, "train_lora": not args.full},
            "dtypes": {"frozen": "fp32", "trainable": "fp32"},
            "workload": {"batch_size": args.batch_size, "lora_rank": RANK, "lora_targets": TARGETS},
        }
    )
    plan = placement.fit(plan, args.budget)
    prepare = {} if args.full else {"unet": add_lora}
    placer = placement.Placer.from_pretrained(args.model, plan, prepare=prepare)
    pipe = DDPMPipeline.from_pretrained(args.model, **placer.components)
    unet, scheduler = pipe.unet, DDIMScheduler.from_config(pipe.scheduler.config)

    images = images_in(args.images) if args.images else drawn_images()
    images = as_batch(images, unet.config.sample_size)
    count = min(args.held_out, max(1, len(images) // 5))
    held_out, images = images[:count], images[count:]
    losses, grids = {}, {}

    def evaluate(moment):
        with placer.phase("sample"):
            losses[moment] = held_out_loss(unet, scheduler, held_out, args)
            print(f"Loss on {count} held-out images {moment}: {losses[moment]:.5f}")
            grids[moment] = sample(unet, scheduler, args)
        grids[moment].save(args.output / f"{moment}.png")

    placer.apply("train")
    optimizer = torch.optim.AdamW(placer.trainable_parameters(), lr=args.learning_rate)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.steps)
    placer.attach(optimizer)
    evaluate("before")
    # The noisiest steps decide what a picture shows, and the plain loss barely counts them.
    weights = (1 / scheduler.alphas_cumprod).clamp(max=200)
    generator = torch.Generator().manual_seed(1)
    for _ in (progress := trange(args.steps, desc="training")):
        batch = torch.randint(len(images), (args.batch_size,), generator=generator)
        timesteps = torch.randint(len(scheduler), (args.batch_size,), generator=generator)
        errors = errors_of(unet, scheduler, images[batch], timesteps, generator, args.device)
        loss = (errors * weights[timesteps].to(args.device)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
        progress.set_postfix(loss=f"{loss.item():.4f}")
    evaluate("after")

    side_by_side(grids).save(args.output / "before-and-after.png")
    if args.full:
        pipe.save_pretrained(args.output / "model")
    else:
        save_file(get_peft_model_state_dict(unet), args.output / "lora.safetensors")
    print(f"Saved the {'model' if args.full else 'LoRA'} and the samples in {args.output}")
    return losses


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("placement").setLevel(logging.INFO)
    try:
        main()
    except (placement.PlacementError, OSError) as error:
        sys.exit(str(error))
