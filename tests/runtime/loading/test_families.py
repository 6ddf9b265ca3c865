"""Each family's components are released, and come back from their own files."""

import json

import narrow
import pytest
import transformers
from support import (
    holds,
    hooks_on,
    plan,
    same_bits,
    values_of,
)
from whole_families import CACHED_TEXT, NEEDS_FAMILIES, loaded, modules_of, save

from placement import Placer
from placement.runtime.modules.build import build

pytestmark = NEEDS_FAMILIES


@pytest.mark.parametrize(
    "family",
    ["flux2-dev", "flux2-klein-4b", "z-image", "krea2", "chroma", "wan22-ti2v-5b", "ltx-2.3"],
)
def test_every_component_is_released_and_comes_back_exact(device, tmp_path, family):
    modules = modules_of(family)
    save(tmp_path, family, modules)
    modules = loaded(tmp_path, modules)
    expected = values_of(modules)
    placer = Placer(modules)
    with placer.phase({name: {"device": "released"} for name in modules}):
        assert not any(holds(p) for module in modules.values() for p in module.parameters())
        with placer.phase({name: {"device": str(device)} for name in modules}):
            assert same_bits(values_of(modules), expected)
    assert same_bits(values_of(modules), expected) and not any(map(hooks_on, modules.values()))


@pytest.mark.parametrize("way", ["loaded", "lazy"])
@pytest.mark.parametrize("family", ["z-image", "krea2"])
def test_an_encoder_that_was_saved_with_its_head_is_released(device, tmp_path, family, way):
    encoder = build(narrow.specs(family)["text_encoder"])
    with_head = {"z-image": "Qwen3ForCausalLM", "krea2": "Qwen3VLForConditionalGeneration"}[family]
    getattr(transformers, with_head)(encoder.config).save_pretrained(tmp_path / "text_encoder")
    index = {"text_encoder": ["transformers", type(encoder).__name__]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    parts = {"text_encoder": type(encoder).from_pretrained(tmp_path, subfolder="text_encoder")}
    expected = values_of(parts)
    chosen = plan(device, CACHED_TEXT, phases={"train": {"text_encoder": {"device": "released"}}})
    placer = Placer.from_pretrained(tmp_path, chosen) if way == "lazy" else Placer(parts, chosen)
    placer.apply("train")
    assert not any(holds(p) for p in placer.components["text_encoder"].parameters())
    with placer.phase("cache_text"):
        assert same_bits(values_of(placer.components), expected)


def test_an_encoder_with_a_tied_head_is_refilled_from_the_bare_models_checkpoint(tmp_path):
    encoder = build(narrow.specs("flux2-klein-4b")["text_encoder"])
    encoder.model.save_pretrained(tmp_path)
    parts = {"text_encoder": type(encoder).from_pretrained(tmp_path)}
    with Placer(parts).phase({"text_encoder": {"device": "released"}}):
        assert not any(holds(p) for p in parts["text_encoder"].parameters())
    assert same_bits(parts["text_encoder"].state_dict(), encoder.state_dict())
