"""What differs between model families: how they encode, and what their denoiser predicts.

Nothing here is about memory. Noise is drawn on the host, so a run is the same on every device.
"""

import sys

import common
import diffusers
import torch
from torch.nn.functional import mse_loss


class StableDiffusion:
    """1.x, 2.x and XL."""

    preset, text_tokens = "sdxl-lora", 77

    def __init__(self, pipe, args):
        self.pipe, self.args = pipe, args
        self.noising = common.Noising(pipe, args)
        self.sample_options = {}

    def encode_image(self, pixels):
        return common.encode_image(self.pipe.vae, pixels, self.args)

    def encode_caption(self, caption):
        options = {"num_images_per_prompt": 1, "do_classifier_free_guidance": False}
        encoded = self.pipe.encode_prompt(prompt=caption, device=self.args.device, **options)
        return [tensor.cpu() for tensor in encoded[::2]]

    def loss(self, latents, text, seed, step=0):
        self.noising.generator.manual_seed(seed)  # So that a resumed run draws the same.
        noisy, timestep, target = self.noising(latents)
        states, *pooled = (tensor.to(self.args.device) for tensor in text)
        added = None
        if pooled:  # SDXL also takes the pooled text, the image's size and its crop.
            size = [self.args.resolution] * 2
            time_ids = torch.tensor([[*size, 0, 0, *size]], device=self.args.device)
            added = {"text_embeds": pooled[0], "time_ids": time_ids}
        with common.autocast(self.args):
            prediction = self.pipe.unet(noisy, timestep, states, added_cond_kwargs=added).sample
        return mse_loss(prediction.float(), target)


class Flow:
    """The families that predict the way from an image to noise. `time` runs from 0 to 1."""

    text_tokens = 512

    def __init__(self, pipe, args):
        self.pipe, self.args = pipe, args
        self.transformer = pipe.transformer
        self.sample_options = {"max_sequence_length": args.text_tokens}

    def encode_image(self, pixels):
        return common.encode_image(self.pipe.vae, pixels, self.args)

    def _encode_prompt(self, *arguments, **options):
        options |= {"device": self.args.device, "max_sequence_length": self.args.text_tokens}
        return [t.cpu() for t in self.pipe.encode_prompt(*arguments, **options) if t is not None]

    def loss(self, latents, text, seed, step=0):
        device, generator = self.args.device, torch.Generator().manual_seed(seed)
        clean = self.pack(latents).to(device)
        noise = torch.randn(clean.shape, generator=generator).to(device)
        if self.pipe.config.get("boundary_ratio"):  # Ranks with shards must call the same expert.
            generator.manual_seed(step)
        time = torch.randn(1, generator=generator).sigmoid().to(device)
        text = [tensor.to(device) for tensor in text]
        with common.autocast(self.args):
            prediction = self.predict(torch.lerp(clean, noise, time), time, *text)
        return mse_loss(prediction.float(), noise - clean)

    def pack(self, latents):
        return latents


class StableDiffusion3(Flow):
    preset, text_tokens = "sd35-lora", 256

    def encode_caption(self, caption):
        return self._encode_prompt(caption, None, None, do_classifier_free_guidance=False)

    def predict(self, noisy, time, states, pooled):
        return self.transformer(noisy, states, pooled, time * 1000).sample


class Flux(Flow):
    preset = "flux-lora"

    def encode_caption(self, caption):
        return self._encode_prompt(caption, None)

    def pack(self, latents):
        return self.pipe._pack_latents(latents, 1, latents.shape[1], *latents.shape[-2:])

    @property
    def side(self):
        """Of the image, in tokens."""
        return self.args.resolution // self.pipe.vae_scale_factor // 2

    def predict(self, noisy, time, states, pooled, text_ids):
        ids = self.pipe._prepare_latent_image_ids(1, self.side, self.side, time.device, time.dtype)
        guidance = torch.ones_like(time) if self.pipe.transformer.config.guidance_embeds else None
        return self.transformer(noisy, states, pooled, time, ids, text_ids, guidance).sample


def _encode_as_clip(vae, pixels, args):
    """For a video VAE, an image is a clip of one frame."""
    latents = vae.encode(pixels[:, :, None].to(args.device, vae.dtype)).latent_dist.mode()
    mean, std = (torch.tensor(vae.config[key]) for key in ("latents_mean", "latents_std"))
    return (latents.float().cpu() - mean.view(-1, 1, 1, 1)) / std.view(-1, 1, 1, 1)


class QwenImage(Flux):
    preset = "qwen-image-lora"

    def encode_image(self, pixels):
        return _encode_as_clip(self.pipe.vae, pixels, self.args)

    def encode_caption(self, caption):
        return self._encode_prompt(caption)

    def predict(self, noisy, time, states, mask=None):
        shapes = [[(1, self.side, self.side)]]
        return self.transformer(noisy, states, mask, time, img_shapes=shapes).sample


class Wan(Flow):
    preset = "wan-lora"

    def __init__(self, pipe, args):
        super().__init__(pipe, args)
        self.sample_options |= {"num_frames": 1, "output_type": "pil"}

    def encode_image(self, pixels):
        return _encode_as_clip(self.pipe.vae, pixels, self.args)

    def encode_caption(self, caption):
        return self._encode_prompt(caption, do_classifier_free_guidance=False)

    def predict(self, noisy, time, states):
        # Wan 2.2 has a second expert for the steps with little noise.
        is_late = time.item() < (self.pipe.config.get("boundary_ratio") or 0)
        expert = self.pipe.transformer_2 if is_late else self.transformer
        return expert(noisy, time * 1000, states).sample


FAMILIES = {
    "StableDiffusionPipeline": StableDiffusion,
    "StableDiffusionXLPipeline": StableDiffusion,
    "StableDiffusion3Pipeline": StableDiffusion3,
    "FluxPipeline": Flux,
    "QwenImagePipeline": QwenImage,
    "WanPipeline": Wan,
}


def find(model):
    """The family of a folder or a hub id, its pipeline's class, and the names of its components.

    `DiffusionPipeline` itself would not do: it ignores the transformers that are passed for Wan.
    """
    index = diffusers.DiffusionPipeline.load_config(model)
    if index["_class_name"] not in FAMILIES:
        sys.exit(f"{model} is a {index['_class_name']}. This example knows: {', '.join(FAMILIES)}.")
    names = [name for name, entry in index.items() if isinstance(entry, list) and all(entry)]
    return FAMILIES[index["_class_name"]], getattr(diffusers, index["_class_name"]), names
