"""Measuring what a real pipeline takes in each phase. Nothing here comes from the tracer.

`sample` is a plain `pipe(prompt)`, and `cache_text` is its `encode_prompt`. The other phases call
the denoiser and the VAE with arguments that the pipeline itself was seen to pass.
"""

import contextlib
import functools
import gc
import inspect
import itertools
import math
from typing import NamedTuple

import common
import narrow
import pytest
import torch
import train_controlnet
import train_flux_streamed
import train_lora
import train_textual_inversion
from accelerate.state import AcceleratorState
from planning import amended
from support import allocated
from torch.utils._pytree import tree_map_only

import placement
from placement import Placer
from placement.runtime.away.classes import plain_class
from placement.runtime.libraries.torch_private import as_stored

PROMPT = "a" * 200


@contextlib.contextmanager
def peak_of(peaks, phase, floor):
    """Keep the highest peak that the blocks for one phase have reached."""
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    yield
    peaks[phase] = max(peaks.get(phase, 0), torch.accelerator.max_memory_allocated() - floor)


class HostBytes(NamedTuple):
    used: int
    """Under tensors that hold something."""
    taken: int
    """With the unused ends of the pinned blocks that those lie in."""


def host_bytes():
    with as_stored():
        return _host_bytes()


def _host_bytes():
    """The bytes of every host tensor that was made since the last `gc.freeze`."""
    gc.collect()
    tensors = [t for t in gc.get_objects() if plain_class(t) in (torch.Tensor, torch.nn.Parameter)]
    # Checkpointing keeps 5 KiB of generator state per block, which only a narrow model would feel.
    generator = torch.get_rng_state().shape
    tensors = [t for t in tensors if t.is_cpu and t.shape != generator]
    ranges = sorted({(t.data_ptr(), t.nbytes) for t in tensors}, key=lambda r: (r[0], -r[1]))
    followed = itertools.pairwise([*ranges, (math.inf, 0)])
    innermost = [size for (start, size), (after, _) in followed if after >= start + size]
    storages = {(s.data_ptr(), s.nbytes()) for s in map(torch.Tensor.untyped_storage, tensors)}
    taken = reached = 0
    for start, size in sorted(storages):
        taken += max(0, start + size - max(start, reached))
        reached = max(reached, start + size)
    return HostBytes(sum(innermost), taken)


def accepted(function, options):
    return {k: v for k, v in options.items() if k in inspect.signature(function).parameters}


class Workout:
    """A narrow family under a plan. `run` fills `peaks` and `host`, by phase."""

    def __init__(self, family, found, plan, device):
        self.plan, self.workload, self.device = plan, plan.workload, device
        self.peaks, self.host = {}, {}
        self._floor = allocated()
        gc.freeze()
        modules = narrow.modules(found, plan.flags.train_adapter)
        # A pipeline keeps a few tensors from its last call, so each call gets a new one.
        self._pipeline = functools.partial(narrow.pipeline, family, modules)
        self.vae, self.controlnet = modules["vae"], modules.get("controlnet")
        self.denoiser = modules.get("unet") or modules["transformer"]
        self._seen = self._watch_a_sample()
        self.placer = narrow.make_placer(plan, modules)
        self._dtype = self.vae.dtype

    def run(self):
        self.placer.apply("train")
        optimizer = torch.optim.AdamW(self.placer.trainable_parameters())
        self.placer.attach(optimizer)
        for phase in self.plan.phases[1:]:  # From here on, the host copies exist.
            with self.placer.phase(phase):
                pass
        for _ in range(2):
            with peak_of(self.peaks, "train", self._floor):
                optimizer.zero_grad()
                self.train()
                optimizer.step()
        for phase in self.plan.phases[1:]:
            with self.placer.phase(phase), peak_of(self.peaks, phase, self._floor):
                getattr(self, phase)()
                self.host[phase] = host_bytes()
        self.placer.apply("unload")
        return self

    def sample(self):
        height, width = self.workload.resolution
        options = {"height": height, "width": width, "num_frames": self.workload.frames or 1}
        options |= {"max_sequence_length": narrow.TOKENS, "image": torch.zeros(1, 3, height, width)}
        pipe = self._pipeline()
        with self._autocast():
            pipe(PROMPT, num_inference_steps=2, **accepted(pipe.__call__, options))

    def cache_text(self):
        options = {"prompt_2": None, "prompt_3": None, "num_images_per_prompt": 1}
        options |= {"do_classifier_free_guidance": False, "max_sequence_length": narrow.TOKENS}
        encode, prompts = self._pipeline().encode_prompt, [PROMPT] * self.workload.batch_size
        return encode(prompt=prompts, device=self.device, **accepted(encode, options))[0]

    def cache_latents(self):
        is_video = self._seen["vae"].ndim == 5
        frames = [self.workload.frames or 1] if is_video else []
        shape = (self.workload.batch_size, 3, *frames, *self.workload.resolution)
        pixels = torch.zeros(shape, dtype=self._dtype, device=self.device)
        self.vae.encode(pixels).latent_dist.sample()

    def denoise(self):
        with self._autocast():
            self._predict(self._on_device(self._seen["denoiser"]))

    def decode(self):
        with self._autocast():
            self.vae.decode(self._on_device(self._seen["vae"]))

    def unload(self):
        pass

    def train(self):
        flags = self.plan.flags
        if not flags.cached_latents:
            with torch.no_grad():
                self.cache_latents()
        text = None
        if not flags.unload_text_encoder:
            text = self.cache_text()
            text = text if text.requires_grad else None
        arguments = self._on_device(self._training_batch())
        if text is not None:
            arguments["encoder_hidden_states"] = text
        latents = arguments.get("sample", arguments.get("hidden_states"))
        noise = torch.randn_like(latents)
        with self._autocast():
            prediction = self._predict(arguments)
        loss = torch.nn.functional.mse_loss(prediction.float(), noise.float())
        self.host["train"] = host_bytes()
        loss.backward()

    def _predict(self, arguments):
        if self.controlnet is not None:
            shape = (len(arguments["sample"]), 3, *self.workload.resolution)
            image = torch.zeros(shape, device=self.device)
            own = accepted(self.controlnet.forward, arguments)
            down, middle = self.controlnet(**own, controlnet_cond=image)
            arguments = arguments | {"down_block_additional_residuals": down}
            arguments["mid_block_additional_residual"] = middle
        return self.denoiser(**arguments)[0]

    def _training_batch(self):
        """The arguments that were seen, for the workload's batch instead of the guided one."""
        seen, batch = self._seen["denoiser"], self.workload.batch_size
        guided = len(seen["encoder_hidden_states"])

        def resized(tensor):
            return tensor[[0] * batch] if tensor.ndim and len(tensor) == guided else tensor

        return tree_map_only(torch.Tensor, resized, seen)

    def _watch_a_sample(self):
        """Sample once on the host. Keep the arguments, as shapes on the meta device."""
        seen = {}

        def on_denoiser(module, args, kwargs):
            bound = inspect.signature(module.forward).bind(*args, **kwargs).arguments
            seen["denoiser"] = {k: v for k, v in bound.items() if not k.endswith("residuals")}
            seen["denoiser"].pop("mid_block_additional_residual", None)

        class Seen(Exception):
            pass

        def on_decode(latents, **_):
            seen["vae"] = latents
            raise Seen

        hook = self.denoiser.register_forward_pre_hook(on_denoiser, with_kwargs=True)
        self.vae.decode = on_decode
        with contextlib.suppress(Seen):
            self.sample()
        hook.remove()
        del self.vae.decode
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), seen)

    def _on_device(self, arguments):
        def made(tensor):
            dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
            return torch.zeros(tensor.shape, dtype=dtype, device=self.device)

        return tree_map_only(torch.Tensor, made, arguments)

    def _autocast(self):
        enabled = self.workload.autocast is not None
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)


EXAMPLES = {
    "LoRA on SD": (train_lora, "sd15", []),
    "LoRA on SDXL": (train_lora, "sdxl", []),
    "ControlNet": (train_controlnet, "sd15", []),
    "textual inversion": (train_textual_inversion, "sd15", []),
    "streamed FLUX": (train_flux_streamed, "flux1-dev", ["--text-tokens", str(narrow.TOKENS)]),
}


def predicted_for_example(result):
    """Each phase's peak. The examples clear their gradients before they leave `train`."""
    peaks = {}
    for name, phase in result["phases"].items():
        memory = phase["memory"]
        peaks[name] = memory["peak"] - (0 if name == "train" else memory["gradients"])
    return peaks


def run_example(name, folder, device):
    """Run an example as it is, on a narrow family. Return its plan, and each phase's peak."""
    example, family, more = EXAMPLES[name]
    pipe = narrow.pipeline(family, narrow.modules(narrow.specs(family)))
    # Textual inversion resizes the embeddings to the tokenizer, so the two must start out equal.
    unused = range(len(pipe.tokenizer), pipe.text_encoder.config.vocab_size)
    pipe.tokenizer.add_tokens([f"<{number}>" for number in unused])
    pipe.save_pretrained(folder / "model")
    peaks, plans, floor, stays = {}, [], allocated(), contextlib.ExitStack()

    class Watched(Placer):
        """Measures from the end of each transition to the start of the next."""

        def apply(self, phase):
            stays.close()
            super().apply(phase)
            self.applied = phase
            stays.enter_context(peak_of(peaks, phase, floor))

        @contextlib.contextmanager
        def phase(self, phase):
            stays.close()
            with super().phase(phase), peak_of(peaks, phase, floor):
                yield
            if hasattr(self, "applied"):
                stays.enter_context(peak_of(peaks, self.applied, floor))

    def noting(make_plan):
        def make(*arguments, **options):
            plans.append(make_plan(*arguments, **options))
            return plans[-1]

        return make

    arguments = ["--model", folder / "model", "--output", folder / "output", "--device", device]
    arguments += ["--steps", 4, "--sample-steps", 2, "--resolution", 64, "--precision", "fp32"]
    with stays, pytest.MonkeyPatch.context() as patch:
        patch.setattr(example if hasattr(example, "Placer") else placement, "Placer", Watched)
        patch.setattr(common, "load_plan", noting(common.load_plan))
        patch.setattr(placement, "fit", noting(placement.fit), raising=False)
        example.main([*map(str, arguments), *more])
    AcceleratorState._reset_state(True)
    peaks.pop("unload", None)  # What is there is the example's last batch.
    return amended(plans[-1], {"workload": {"text_tokens": narrow.TOKENS}}), peaks
