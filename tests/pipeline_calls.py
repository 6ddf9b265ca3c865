"""How each diffusers pipeline calls its components: the shapes, dtypes, masks and ids.

Each class is written from its pipeline's source, and nothing here comes from the tracer. Pipelines
branch on values, which the null device does not have, so they cannot be run themselves.
"""

import torch
from torch.nn.functional import mse_loss

from placement.models.families import shipped_families

BF16, FP32 = torch.bfloat16, torch.float32


def noise(*shape, dtype=BF16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def ones(*shape, dtype=torch.long):
    """Ids, or the mask of a caption that has the greatest length."""
    return torch.ones(*shape, device="cuda", dtype=dtype)


class Calls:
    """What most pipelines do. `modules` needs only the components that are called."""

    tokens = 512
    guided_batch = 1
    """Two where a pipeline runs the prompt and the negative prompt in one batch."""
    pixels_per_cell = 8
    frames_per_cell = None
    """None for a VAE that takes no axis of frames."""

    def __init__(self, modules, workload):
        self.modules, self.workload = modules, workload
        self.frames = workload.frames or 1
        self.control_images = workload.control_images or 0
        self.height, self.width = (side // self.pixels_per_cell for side in workload.resolution)

    @property
    def cells(self):
        """The size of one sample's latents, without the channels."""
        if self.frames_per_cell is None:
            return self.height, self.width
        return (self.frames - 1) // self.frames_per_cell + 1, self.height, self.width

    def encode_text(self, batch):
        for name, encoder in self.modules.items():
            if not name.startswith("text_encoder"):
                continue
            if "CLIP" in type(encoder).__name__:
                text = encoder(ones(batch, 77), output_hidden_states=True).hidden_states[-1]
            else:
                text = encoder(ones(batch, self.tokens))[0]
        return text

    def encode_prompts(self):
        """The text of one guided sample."""
        self.encode_text(1)

    def encode(self, batch):
        frames = [] if self.frames_per_cell is None else [self.frames]
        pixels = noise(batch, 3, *frames, *self.workload.resolution)
        self.modules["vae"].encode(pixels).latent_dist.sample()

    def decode(self):
        vae = self.modules["vae"]
        channels = vae.config.get("z_dim") or vae.config.latent_channels
        vae.decode(noise(1, channels, *self.cells))

    def latents(self, model, batch):
        """The part of a denoiser's input that is noised."""
        return noise(batch, model.config.in_channels, *self.cells)

    def predict(self, model, latents, text=None):
        """`text` is given when an encoder runs in the same step."""
        arguments = self.conditions(model, len(latents))
        if text is not None:
            arguments["encoder_hidden_states"] = text
        return self.call(model, latents, arguments)

    def conditions(self, model, batch):
        raise NotImplementedError

    def call(self, model, latents, arguments):
        return model(latents, **arguments, return_dict=False)[0]

    def loss(self, prediction, target):
        return mse_loss(prediction.float(), target.float())

    def read(self, batch, tokens, mask_dtype=torch.long, **options):
        """All that a language model returns. A pipeline holds it while it picks its layers."""
        return self.modules["text_encoder"](
            input_ids=ones(batch, tokens),
            attention_mask=ones(batch, tokens, dtype=mask_dtype),
            output_hidden_states=True,
            **options,
        )


class StableDiffusion(Calls):
    guided_batch = 2

    def conditions(self, model, batch):
        config = model.config
        text = noise(batch, 77, config.cross_attention_dim)
        conditions = {"timestep": noise(batch), "encoder_hidden_states": text}
        if config.addition_embed_type == "text_time":
            times = (config.projection_class_embeddings_input_dim - 1280) // 256
            added = {"text_embeds": noise(batch, 1280), "time_ids": noise(batch, times)}
            conditions["added_cond_kwargs"] = added
        return conditions

    def call(self, model, latents, arguments):
        if "controlnet" in self.modules:
            image = noise(len(latents), 3, *self.workload.resolution, dtype=FP32)
            down, middle = self.modules["controlnet"](
                latents, **arguments, controlnet_cond=image, return_dict=False
            )
            arguments["down_block_additional_residuals"] = [part.to(BF16) for part in down]
            arguments["mid_block_additional_residual"] = middle.to(BF16)
        return super().call(model, latents, arguments)


class StableDiffusion3(Calls):
    tokens = 256
    guided_batch = 2

    def conditions(self, model, batch):
        return {
            "timestep": noise(batch),
            "encoder_hidden_states": noise(batch, 77 + self.tokens, 4096),
            "pooled_projections": noise(batch, 2048),
        }


class Packed(Calls):
    """Pipelines that make a token of each 2 x 2 cells, and append those of the control images."""

    @property
    def patches(self):
        return self.height * self.width // 4

    @property
    def image_tokens(self):
        return self.patches * (1 + self.control_images)

    def latents(self, model, batch):
        return noise(batch, self.patches, model.config.in_channels)

    def call(self, model, latents, arguments):
        if not self.control_images:
            return super().call(model, latents, arguments)
        controls = [torch.randn_like(latents) for _ in range(self.control_images)]
        joined = torch.cat([latents, *controls], dim=1)
        return super().call(model, joined, arguments)[:, : self.patches]


class Flux(Packed):
    def conditions(self, model, batch):
        return {
            "timestep": noise(batch),
            "guidance": noise(batch, dtype=FP32),
            "encoder_hidden_states": noise(batch, self.tokens, 4096),
            "pooled_projections": noise(batch, 768),
            "img_ids": noise(self.image_tokens, 3),
            "txt_ids": noise(self.tokens, 3),
        }


class Chroma(Packed):
    def encode_text(self, batch):
        ids = ones(batch, self.tokens)
        return self.modules["text_encoder"](ids, attention_mask=torch.ones_like(ids))[0]

    def conditions(self, model, batch):
        return {
            "timestep": noise(batch),
            "encoder_hidden_states": noise(batch, self.tokens, 4096),
            "img_ids": noise(self.image_tokens, 3),
            "txt_ids": noise(self.tokens, 3),
            # The caption's mask has the text's dtype, and joining the image's keeps that.
            "attention_mask": ones(batch, self.tokens + self.image_tokens, dtype=BF16),
        }


class Flux2(Packed):
    layers = (10, 20, 30)

    def encode_text(self, batch):
        output = self.read(batch, self.tokens, use_cache=False)
        picked = torch.stack([output.hidden_states[layer] for layer in self.layers], dim=1)
        return picked.transpose(1, 2).flatten(2)

    def conditions(self, model, batch):
        return {
            "timestep": noise(batch),
            "guidance": noise(batch, dtype=FP32),
            "encoder_hidden_states": noise(batch, self.tokens, model.config.joint_attention_dim),
            "img_ids": ones(batch, self.image_tokens, 4),
            "txt_ids": ones(batch, self.tokens, 4),
        }


class Flux2Klein(Flux2):
    layers = (9, 18, 27)

    def conditions(self, model, batch):
        return super().conditions(model, batch) | {"guidance": None}


class ZImage(Calls):
    guided_batch = 2

    def encode_text(self, batch):
        return self.read(batch, self.tokens, torch.bool).hidden_states[-2]

    def predict(self, model, latents, text=None):
        batch = len(latents)
        if text is None:
            text = noise(batch, self.tokens, model.config.cap_feat_dim)
        images = list(latents.unsqueeze(2))
        outputs = model(images, noise(batch, dtype=FP32), list(text), return_dict=False)[0]
        return -torch.stack([output.float() for output in outputs]).squeeze(2)


class Krea2(Packed):
    frames_per_cell = 4
    template_tokens = 34

    def encode_text(self, batch):
        tokens = self.template_tokens + self.tokens
        positions = ones(batch, tokens).expand(3, -1, -1)
        output = self.read(batch, tokens, torch.bool, position_ids=positions)
        return torch.stack(output.hidden_states[2::3], dim=2)[:, self.template_tokens :]

    def conditions(self, model, batch):
        config = model.config
        text = noise(batch, self.tokens, config.num_text_layers, config.text_hidden_dim)
        return {
            "timestep": noise(batch),
            "encoder_hidden_states": text,
            "encoder_attention_mask": ones(batch, self.tokens, dtype=torch.bool),
            "position_ids": noise(self.tokens + self.image_tokens, 3, dtype=FP32),
        }


class QwenImage(Packed):
    frames_per_cell = 4
    template_tokens = 34

    def encode_text(self, batch):
        output = self.read(batch, self.template_tokens + self.tokens)
        return output.hidden_states[-1][:, self.template_tokens :]

    def conditions(self, model, batch):
        """There is no mask: the pipeline drops one that hides nothing."""
        shape = (1, self.height // 2, self.width // 2)
        return {
            "timestep": noise(batch),
            "encoder_hidden_states": noise(batch, self.tokens, 3584),
            "img_shapes": [[shape] * (1 + self.control_images)] * batch,
        }


class QwenImageEdit(QwenImage):
    """The encoder's vision tower is not run, since it reads the image's grid from the device."""

    template_tokens = 64

    @property
    def tokens(self):
        # The encoder sees an image at 384 px, in cells of 28 px, between two markers.
        return 512 + self.control_images * (14 * 14 + 2)


class Wan(Calls):
    frames_per_cell = 4

    def encode_text(self, batch):
        ids = ones(batch, self.tokens)
        return self.modules["text_encoder"](ids, torch.ones_like(ids))[0]

    def conditions(self, model, batch):
        text = noise(batch, self.tokens, 4096)
        return {"timestep": noise(batch, dtype=FP32), "encoder_hidden_states": text}


class WanWithExpandedTimesteps(Wan):
    pixels_per_cell = 16

    def conditions(self, model, batch):
        frames, height, width = self.cells
        per_token = noise(frames * height * width // 4, dtype=FP32)
        return super().conditions(model, batch) | {"timestep": per_token.expand(batch, -1)}


class WanImageToVideo(Wan):
    def latents(self, model, batch):
        return noise(batch, model.config.out_channels, *self.cells)

    def call(self, model, latents, arguments):
        # Four channels of a mask, and the latents of a clip that has only its first frame.
        condition = noise(len(latents), 4 + 16, *self.cells, dtype=FP32)
        return super().call(model, torch.cat([latents, condition], dim=1).to(BF16), arguments)


class LTX2(Calls):
    tokens = 1024
    guided_batch = 2
    pixels_per_cell = 32
    frames_per_cell = 8
    fps = 24.0

    @property
    def audio_frames(self):
        """A second is 100 frames of the spectrogram, and the audio VAE makes one of every four."""
        return round(self.frames / self.fps * 25)

    def encode_text(self, batch):
        return self._connect(self._all_layers(batch))

    def encode_prompts(self):
        prompt, negative = self._all_layers(1), self._all_layers(1)
        prompt = torch.cat([negative, prompt])
        self._connect(prompt)

    def _all_layers(self, batch):
        output = self.read(batch, self.tokens)
        return torch.stack(output.hidden_states, dim=-1).flatten(2).repeat(1, 1, 1)

    def _connect(self, layers):
        mask = ones(len(layers), self.tokens)
        return self.modules["connectors"](layers, mask, padding_side="left")[0]

    def encode(self, batch):
        super().encode(batch)
        spectrogram = noise(batch, 2, 4 * self.audio_frames - 3, 64)
        self.modules["audio_vae"].encode(spectrogram).latent_dist.sample()

    def decode(self):
        # Unpacking the tokens copies nothing, so the latents come with their channels last.
        latents = noise(1, *self.cells, 128).permute(0, 4, 1, 2, 3)
        self.modules["vae"].decode(latents, None)
        sound = noise(1, self.audio_frames, 8, 16).transpose(1, 2)
        spectrogram = self.modules["audio_vae"].decode(sound, return_dict=False)[0]
        self.modules["vocoder"](spectrogram)

    def latents(self, model, batch):
        frames, height, width = self.cells
        return noise(batch, frames * height * width, model.config.in_channels)

    def conditions(self, model, batch):
        config, (frames, height, width) = model.config, self.cells
        timestep, mask = noise(batch, dtype=FP32), ones(batch, self.tokens)
        audio_text = noise(batch, self.tokens, config.audio_cross_attention_dim)
        video_coords = model.rope.prepare_video_coords(batch, *self.cells, "cuda", fps=self.fps)
        return {
            "audio_hidden_states": noise(batch, self.audio_frames, config.audio_in_channels),
            "encoder_hidden_states": noise(batch, self.tokens, config.cross_attention_dim),
            "audio_encoder_hidden_states": audio_text,
            "timestep": timestep,
            "sigma": timestep,
            "encoder_attention_mask": mask,
            "audio_encoder_attention_mask": mask,
            "num_frames": frames,
            "height": height,
            "width": width,
            "fps": self.fps,
            "audio_num_frames": self.audio_frames,
            "video_coords": video_coords,
            "audio_coords": model.audio_rope.prepare_audio_coords(batch, self.audio_frames, "cuda"),
            "use_cross_timestep": True,
        }

    def call(self, model, latents, arguments):
        return model(latents, **arguments, return_dict=False)

    def loss(self, prediction, target):
        video, sound = prediction
        return super().loss(video, target) + super().loss(sound, torch.randn_like(sound))


BY_PIPELINE = {
    "StableDiffusionPipeline": StableDiffusion,
    "StableDiffusionXLPipeline": StableDiffusion,
    "StableDiffusionXLImg2ImgPipeline": StableDiffusion,
    "StableDiffusion3Pipeline": StableDiffusion3,
    "FluxPipeline": Flux,
    "FluxKontextPipeline": Flux,
    "ChromaPipeline": Chroma,
    "Flux2Pipeline": Flux2,
    "Flux2KleinPipeline": Flux2Klein,
    "ZImagePipeline": ZImage,
    "Krea2Pipeline": Krea2,
    "QwenImagePipeline": QwenImage,
    "QwenImageEditPlusPipeline": QwenImageEdit,
    "WanPipeline": Wan,
    "WanImageToVideoPipeline": WanImageToVideo,
    "LTX2Pipeline": LTX2,
}


def calls_for(family, modules, workload):
    if family == "wan22-ti2v-5b":  # Its pipeline's config sets `expand_timesteps`.
        return WanWithExpandedTimesteps(modules, workload)
    return BY_PIPELINE[shipped_families()[family].pipeline](modules, workload)
