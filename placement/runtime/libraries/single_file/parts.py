"""The parts of a file that may be one component, found from the structure of its keys."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from placement.runtime.libraries.single_file.views import Layout, add, whole

Shapes = Mapping[str, tuple[int, ...]]

_ADAPTER = re.compile(r"[._](lora|lycoris|lokr|hada|oft|dora|ia3)[._]")
# The remains of training, and the tokenizers that ComfyUI stores as tensors.
_NO_WEIGHT = re.compile(r"(model_ema|loss)\.|(logit_scale|spiece_model|tekken_model)$")
# Only a component that has no prefix needs these, to tell its neighbours from its own extras.
_NEIGHBOUR = re.compile(
    r"(model\.diffusion_model|first_stage_model|cond_stage_model|conditioner|text_encoders"
    r"|vae|audio_vae|vocoder)\."
)
_LONGEST_KEY = 300
_DEEPEST_PREFIX = 6
_MOST_PARTS = 16


class Part(NamedTuple):
    """The tensors under one prefix, named without it."""

    prefix: str
    weights: Layout
    extras: Layout
    """Adapters and absurd keys. A converter might take them for weights, or never finish."""


def is_extra(key: str) -> bool:
    """Whether a key is an adapter's, or could be no model's."""
    return _is_absurd(key) or bool(_ADAPTER.search(key))


def _is_absurd(key: str) -> bool:
    return len(key) > _LONGEST_KEY or not key.isascii() or bool(re.search(r"\.\d{4}", key))


def likely_parts(shapes: Shapes, wanted: Shapes) -> Iterator[Part]:
    """The few parts whose tensors are most like those that a model wants, in number and shape."""
    keys_under = collections.defaultdict(list)
    for key in shapes:
        if not (is_extra(key) or key.startswith("model_ema.")):
            for prefix in _prefixes(key):
                keys_under[prefix].append(key)
    own_children = {name.partition(".")[0] for name in wanted}
    wanted_shapes = collections.Counter(wanted.values())
    overlaps = {}
    for prefix, keys in keys_under.items():
        # Fused layers and a missing vision tower make for fewer keys than weights.
        if len(keys) < len(wanted) // 8:
            continue
        keys = [key for key in keys if not _is_foreign(key, prefix, own_children)]
        # Some converters take quadratic time.
        if 0 < len(keys) <= 2 * len(wanted) + 512:
            common = collections.Counter(shapes[key] for key in keys) & wanted_shapes
            overlaps[prefix] = common.total()
    likeliest = sorted(overlaps, key=lambda prefix: (-overlaps[prefix], len(prefix), prefix))
    for prefix in likeliest[:_MOST_PARTS]:
        part = Part(prefix, {}, {})
        for key, shape in shapes.items():
            if key.startswith(prefix) and not _is_foreign(key, prefix, own_children):
                _put(part, key.removeprefix(prefix), key, shape)
        yield part


def scattered_part(shapes: Shapes, pattern: str) -> Part:
    """The tensors whose keys have this pattern anywhere, named from there on."""
    part = Part("", {}, {})
    for key, shape in shapes.items():
        if found := re.search(pattern, key):
            _put(part, key[found.start() :], key, shape)
    return part


def adapters_outside(shapes: Shapes, part: Part, names: Collection[str]) -> Layout:
    """The adapters elsewhere in the file that are for layers of a part, or for those in `names`.

    Trainers give them a prefix of their own, and some spell each dot as an underscore.
    """
    # A prefix of the model's own, such as `text_model.`, sets it apart from no other component.
    is_alone = bool(part.prefix) and all(name.startswith(part.prefix) for name in names)
    layers = {name.rpartition(".")[0].replace(".", "_") for name in (*part.weights, *names)}
    inside = {weight.views[0].key for weight in part.extras.values()}
    found = {}
    for key, shape in shapes.items():
        if key in inside or _is_absurd(key) or not (markers := list(_ADAPTER.finditer(key))):
            continue
        words = re.split(r"[._]", key[: markers[-1].start()])
        starts = range(min(len(words), _DEEPEST_PREFIX + 1))
        if is_alone or any("_".join(words[start:]) in layers for start in starts):
            found[key] = whole(key, shape)
    return found


def _prefixes(key: str) -> Iterator[str]:
    prefix = ""
    yield prefix
    for word in key.split(".", _DEEPEST_PREFIX)[:-1]:
        prefix += f"{word}."
        yield prefix


def _is_foreign(key: str, prefix: str, own_children: Collection[str]) -> bool:
    name = key.removeprefix(prefix)
    if name.partition(".")[0] in own_children:
        return False
    return bool(_NO_WEIGHT.match(name) or (not prefix and _NEIGHBOUR.match(name)))


def _put(part: Part, name: str, key: str, shape: tuple[int, ...]) -> None:
    add(part.extras if is_extra(key) else part.weights, name, whole(key, shape))
