"""The sizes of a SimpleTuner job's batches, from its data backend file, and of its samples."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any, NamedTuple

from placement.errors import quote
from placement.formats.position import Position
from placement.jobs.job import ASSUMED_TOKENS, Job
from placement.jobs.settings import Settings
from placement.plan.values import Choice, wrong_type

_RESOLUTION_TYPE = Choice("resolution type", ("pixel_area", "pixel", "area"))
# What these families set `aspect_bucket_alignment` to, whatever the file says.
_ALIGNMENT = {
    **dict.fromkeys(("sd1x", "sdxl", "sd3", "flux", "ltxvideo2"), 64),
    **dict.fromkeys(("qwen_image", "wan"), 32),
    "flux2": 16,
}
_FRAME_RATE = {"wan": 15, "ltxvideo2": 25}
_CLIP_SECONDS = 5
_MOST_SAMPLE_FRAMES = {"wan": 81, "ltxvideo2": 125}
_SD3_TOKENS, _CLIP_TOKENS = 154, 77
_SMALLEST_SAMPLE = 128
_PROMPT_SOURCES = (
    *("validation_prompt", "validation_prompt_library", "user_prompt_library"),
    *("validation_using_datasets", "validation_input", "controlnet", "control"),
)


class Backend(NamedTuple):
    """One entry of the data backend file: a dataset, or a place for a cache."""

    file: Settings
    item: str

    def key(self, name: str) -> str:
        return f"{self.item}.{name}"

    def flag(self, name: str) -> bool:
        return self.file.flag(self.key(name))


class _Load(NamedTuple):
    batch: int
    side: int
    frames: int
    dataset: Backend | None


class _Size:
    """A side in pixels, or an area in megapixels."""

    def parse(self, value: Any, at: Position) -> float:
        with contextlib.suppress(ValueError):
            if 0 < float(str(value)) <= 10**5:
                return float(value)
        raise wrong_type(value, at, "a number above 0, such as 1024")


def family_of(settings: Settings) -> str:
    return settings.text("model_family").lower()


def flavour_of(settings: Settings) -> str:
    return settings.text("model_flavour").lower() if settings.is_on("model_flavour") else ""


def read_backends(job: Job) -> list[Backend]:
    """Those that are not disabled."""
    file = job.other_file("data_backend_config", "multidatabackend.json")
    if file is None:
        return []
    backends = [Backend(file, item) for item in file.items("")]
    backends = [b for b in backends if not (b.flag("disabled") or b.flag("disable"))]
    if not any(_kind(backend) in ("image", "video") for backend in backends):
        job.assumed.append("the job's own sizes, since data_backend_config has no images or clips")
    return backends


def read_sizes(job: Job, backends: list[Backend]) -> None:
    """The dataset whose batch has the most pixels decides the peak."""
    settings = job.settings
    datasets = [backend for backend in backends if _kind(backend) in ("image", "video")]
    job.put("workload.batch_size", settings.count("train_batch_size", 4))
    loads = [_load_of(job, dataset) for dataset in datasets] or [_load_of(job, None)]
    load = max(loads, key=lambda load: load.batch * load.side**2 * load.frames)
    if load.batch != job.data["workload"]["batch_size"]:
        job.put("workload.batch_size", load.batch)
    job.set_size(load.side, load.side, load.frames)
    _read_conditioning(job, datasets)
    _read_caption_length(job)
    job.cache_images(at_once=_encoded_at_once(settings, load.dataset))


def _encoded_at_once(settings: Settings, dataset: Backend | None) -> int:
    """Clips go one by one unless their own dataset has a `vae_batch_size`."""
    if family_of(settings) == "wan" or settings.flag("vae_enable_slicing"):
        return 1
    if dataset and dataset.file.has(dataset.key("vae_batch_size")):
        return dataset.file.count(dataset.key("vae_batch_size"))
    return 1 if _is_video(settings, dataset) else settings.count("vae_batch_size", 4)


def _is_video(settings: Settings, dataset: Backend | None) -> bool:
    return _kind(dataset) == "video" if dataset else family_of(settings) in _FRAME_RATE


def _kind(backend: Backend) -> str:
    return backend.file.text(backend.key("dataset_type"), "image").lower()


def _load_of(job: Job, dataset: Backend | None) -> _Load:
    """A dataset has the job's value for whatever it leaves out."""
    settings = job.settings

    def source(name: str) -> tuple[Settings, str]:
        if dataset and dataset.file.has(dataset.key(name)):
            return dataset.file, dataset.key(name)
        return settings, name

    file, key = source("resolution_type")
    unit = file.get(key, _RESOLUTION_TYPE, "pixel_area")
    file, key = source("resolution")
    side = file.get(key, _Size(), 1024)
    if unit == "area":
        if side > 100:
            raise file.find(key)[1].error(
                f"resolution_type is 'area', so {side:g} means megapixels. Use 'pixel_area'."
            )
        side = math.sqrt(side * 10**6)
    elif unit == "pixel" and not (dataset and _is_cropped_square(dataset)):
        job.assumed.append(
            "square images, though resolution_type 'pixel' fixes only the short side"
        )
    step = _alignment(settings)
    aligned = max(1, round(side / step)) * step
    file, key = source("train_batch_size")
    return _Load(file.count(key, 4), aligned, _frames_of(job, dataset), dataset)


def _alignment(settings: Settings) -> int:
    """The sides of every bucket are multiples of this."""
    family = family_of(settings)
    if family == "wan" and "5b" in flavour_of(settings):
        return 64
    may_choose = family == "qwen_image" and settings.flag("i_know_what_i_am_doing")
    if family in _ALIGNMENT and not may_choose:
        return _ALIGNMENT[family]
    return settings.count("aspect_bucket_alignment") or 64


def _is_cropped_square(dataset: Backend) -> bool:
    key = dataset.key("crop_aspect")
    return dataset.flag("crop") and dataset.file.text(key, "square") == "square"


def _frames_of(job: Job, dataset: Backend | None) -> int:
    settings, family = job.settings, family_of(job.settings)
    if not _is_video(settings, dataset):
        return 1
    if dataset and dataset.file.has(dataset.key("video.num_frames")):
        return dataset.file.count(dataset.key("video.num_frames"))
    rate = settings.count("framerate") if settings.is_on("framerate") else 0
    frames = _CLIP_SECONDS * (rate or _FRAME_RATE.get(family, 30))
    job.assumed.append(
        f"clips of {_CLIP_SECONDS} seconds, SimpleTuner's default for video.num_frames"
    )
    return frames


def _read_conditioning(job: Job, datasets: list[Backend]) -> None:
    settings, family, flavour = job.settings, family_of(job.settings), flavour_of(job.settings)
    counts = [
        len(dataset.file.one_or_more(dataset.key(name)))
        for dataset in datasets
        for name in ("conditioning", "conditioning_data")
    ]
    count = max(counts, default=0)
    if not count or settings.flag("controlnet") or settings.flag("control"):
        return
    if settings.text("conditioning_multidataset_sampling", "random") != "combined":
        count = 1
    is_edit_model = family == "flux2" or flavour.startswith(("kontext", "edit"))
    if is_edit_model or (family == "krea2" and settings.flag("krea2_reference_latents")):
        job.set_control_images(count, "conditioning")
    else:
        job.unaccounted.append("conditioning (this model is sized without control images)")


def _read_caption_length(job: Job) -> None:
    settings, family = job.settings, family_of(job.settings)
    key = "tokenizer_max_length"
    tokens = settings.count(key) if settings.is_on(key) else 0
    if family == "sd3":
        if not settings.flag("i_know_what_i_am_doing"):
            tokens = min(tokens, _SD3_TOKENS)
        job.put("workload.text_tokens", _CLIP_TOKENS + (tokens or _SD3_TOKENS))
    elif flavour_of(settings) == "schnell":
        job.put("workload.text_tokens", 256)
    elif family == "z_image" and not 0 < tokens < ASSUMED_TOKENS:
        job.assume_short_captions()
    elif tokens and family in ("z_image", "chroma"):
        job.put("workload.text_tokens", tokens)
    elif tokens and family not in ("flux", "flux2", "wan", "ltxvideo2"):  # These overrule it.
        job.unaccounted.append(f"{key} (captions are counted at the model's usual length)")


def read_sampling(job: Job, backends: list[Backend]) -> None:
    settings, family = job.settings, family_of(job.settings)
    if family == "wan" or settings.flag("vae_enable_tiling"):
        job.tile_vae("vae_enable_tiling")
    if settings.flag("validation_disable") or not _has_prompts(job, backends):
        job.never_samples()
        return
    if job.data["flags"]["unload_text_encoder"]:
        job.cache_prompts("text_encoder")
    job.sample_beside_denoiser()
    width, height = max(_sample_sizes(settings), key=math.prod)
    frames = settings.count("validation_num_video_frames")
    if most := _MOST_SAMPLE_FRAMES.get(family):
        frames = min(frames or most, most)
    job.set_sample_size(height, width, frames or job.data["workload"]["frames"])


def _has_prompts(job: Job, backends: list[Backend]) -> bool:
    settings = job.settings
    # Every family but Wan also samples an empty prompt, unless it is told not to.
    if family_of(settings) != "wan" and not settings.flag("validation_disable_unconditional"):
        return True
    # An edit model takes its prompts from the datasets.
    if "control_images" in job.data["workload"] or "conditioning" in map(_kind, backends):
        return True
    return any(map(settings.is_on, _PROMPT_SOURCES))


def _sample_sizes(settings: Settings) -> list[tuple[int, int]]:
    """Each as its width and its height."""
    written = settings.text("validation_resolution", "256").lower()
    if re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?", written):
        number = int(float(written))
        if 0 < number < _SMALLEST_SAMPLE:  # SimpleTuner takes it for thousands of pixels.
            side = 1024 if number == 1 else number * 1000
            return [(side, side)]
    sizes = []
    for text in written.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,5})(?:\.0)?(?:\s*x\s*([0-9]{1,5}))?\s*", text)
        if not match:
            raise settings.find("validation_resolution")[1].error(
                f"validation_resolution has {quote(text)}. Write sizes as 1024 or 1280x768, with "
                "commas between them."
            )
        sizes.append((int(match[1]), int(match[2] or match[1])))
    return sizes
