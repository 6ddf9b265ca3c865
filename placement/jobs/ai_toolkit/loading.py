"""What ai-toolkit has on the card while it loads. Each architecture has an order of its own."""

from __future__ import annotations

from collections.abc import Iterator

from placement.estimate.habits import Form, Held, Moment
from placement.jobs.job import Job

_DENOISER: Held = (("unet", Form.AS_IN_TRAINING),)
_WHOLE_DENOISER: Held = (("unet", Form.WHOLE),)
_ENCODERS: Held = (("text_encoder", Form.AS_IN_TRAINING),)
_WHOLE_ENCODERS: Held = (("text_encoder", Form.WHOLE),)
_VAE: Held = (("vae", Form.AS_IN_TRAINING),)


def read(job: Job, arch: str) -> None:
    low_vram = job.settings.flag("model.low_vram")
    on_card = [*_before_quantizing(job, arch, low_vram), _at_the_end(job, arch, low_vram)]
    moments = [Moment(on_card=held) for held in on_card]
    # What is quantised in RAM is read from a mapped file, so only the result takes memory there.
    moments.append(Moment(in_ram=(("unet", Form.QUANTIZED),)))
    if job.storage and job.storage.is_fp8:  # But such a file is widened first, all of it.
        moments.append(Moment(in_ram=_WHOLE_DENOISER))
    job.adopt(loading=tuple(moments))


def _before_quantizing(job: Job, arch: str, low_vram: bool) -> Iterator[Held]:
    """The moments at which a component is there in 16 bits, or with none of it offloaded."""
    quantize = job.settings.flag("model.quantize")
    quantize_te = job.settings.flag("model.quantize_te", quantize)
    # Quantising block by block leaves the denoiser in RAM.
    loaded_before: Held = () if low_vram or quantize else _DENOISER
    if arch in ("sd3", "flux", "flux_kontext", "chroma"):
        if not (low_vram and arch in ("sd3", "flux")):
            yield _WHOLE_DENOISER
        yield (("unet", Form.QUANTIZED), *_WHOLE_ENCODERS)
    elif arch.startswith(("zimage", "qwen_image")):
        yield (("text_encoder", Form.WHOLE_LESS_SWAPPED),)
    elif arch == "krea2" and quantize_te:
        yield (() if low_vram else _DENOISER) + _WHOLE_ENCODERS
    elif arch.startswith("flux2"):
        if not quantize:
            yield _WHOLE_DENOISER
        if arch == "flux2" or not (quantize_te or low_vram):
            yield loaded_before + _WHOLE_ENCODERS
    elif arch.startswith("wan22_14b") and not low_vram:
        yield (("transformer", Form.QUANTIZED), ("transformer_2", Form.WHOLE))
        yield _DENOISER + _WHOLE_ENCODERS
    elif arch.startswith("wan"):
        if not low_vram:
            yield _WHOLE_DENOISER
        yield loaded_before + _WHOLE_ENCODERS


def _at_the_end(job: Job, arch: str, low_vram: bool) -> Held:
    """Even with cached captions, the denoiser comes to the card before the encoders leave it."""
    if low_vram and arch.startswith("wan22_14b"):
        return _ENCODERS + _VAE  # Its experts come only when they are called.
    caches = job.settings.flag("train.cache_text_embeddings")
    if low_vram and caches and arch.startswith(("krea2", "flux2")):
        return _DENOISER + _VAE
    return _DENOISER + _ENCODERS + _VAE
