"""What a script's `prepare` has frozen, loaded or resized stands."""

import pytest
import tiny
import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from support import add_adapter, learners_of, needs, plan, same_bits, step

from placement import Placer, StateError

MIXED = {"frozen": "bf16", "trainable": "fp32"}


@pytest.fixture
def folder(tmp_path):
    tiny.build(tiny.flux)[0].save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def prepared(folder, device, prepare, **keys):
    placer = Placer.from_pretrained(folder, plan(device, **keys), prepare={"transformer": prepare})
    placer.apply("train")
    return placer, placer.components["transformer"]


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("when", ["in prepare", "after train"])
def test_a_frozen_adapter_stays_frozen_until_the_script_thaws_it(device, folder, when):
    def freeze(model, is_frozen=True):
        for name, weight in model.named_parameters():
            if ".assistant." in name:
                weight.requires_grad_(not is_frozen)

    def prepare(model):
        add_adapter(model, "assistant"), add_adapter(model)
        model.set_adapters(["assistant", "default"])
        freeze(model, when == "in prepare")

    placer, model = prepared(folder, device, prepare)
    freeze(model)
    placer.apply({"transformer": {"trainable": "none"}})
    placer.apply("train")
    with placer.phase("sample"):
        model.set_adapters(["assistant", "default"])  # PEFT makes both learn.
    placer.apply("train")
    assert {name.split(".")[-2] for name in learners_of(model)} == {
        "default"
    } and placer.check() == []
    freeze(model, False)
    placer.apply("train")
    assert {name.split(".")[-2] for name in learners_of(model)} == {"default", "assistant"}


@pytest.mark.parametrize("option", [{}, {"bias": "all"}, {"modules_to_save": ["proj_out"]}])
@pytest.mark.parametrize("resumes", [False, True])
def test_what_learns_in_fp32_is_not_rounded_by_a_16_bit_load(device, folder, option, resumes):
    add_adapter(plain := tiny.build(tiny.flux)[0], **option)
    with torch.no_grad():
        for name, weight in plain.named_parameters():
            if resumes and weight.requires_grad:
                weight.add_(0.001)
            elif "lora_" in name:  # PEFT draws these, and gives them the layer's dtype.
                weight.copy_(weight.bfloat16())

    def prepare(model):
        add_adapter(model, **option)
        if resumes:
            set_peft_model_state_dict(model, get_peft_model_state_dict(plain))

    _, model = prepared(folder, device, prepare, dtypes=MIXED)
    assert same_bits(learners_of(model), learners_of(plain))
    assert model.x_embedder.weight.dtype == torch.bfloat16


def test_a_lora_file_that_diffusers_loads_in_prepare_is_not_rounded(device, folder, tmp_path):
    needs("diffusers", 0, 36)
    add_adapter(plain := tiny.build(tiny.flux)[0])
    plain.save_lora_adapter(tmp_path)

    def prepare(model):
        options = {"weight_name": "pytorch_lora_weights.safetensors", "adapter_name": "default"}
        model.load_lora_adapter(tmp_path, prefix=None, low_cpu_mem_usage=True, **options)

    assert same_bits(
        learners_of(prepared(folder, device, prepare, dtypes=MIXED)[1]), learners_of(plain)
    )


def test_a_prepare_that_returns_the_resized_table_keeps_its_encoder(device, tmp_path):
    tiny.build(tiny.clip)[0].save_pretrained(tmp_path)
    prepare = {"text_encoder": lambda model: model.resize_token_embeddings(60, mean_resizing=False)}
    placer = Placer.from_pretrained(tmp_path, plan(device, {}), prepare=prepare)
    placer.apply("train")
    encoder = placer.components["text_encoder"]
    assert encoder(torch.tensor([[0, 55, 49]], device=device)).last_hidden_state.shape == (1, 3, 16)


def test_an_optimizer_from_before_prepare_is_refused(device, folder):
    placer = Placer.from_pretrained(folder, plan(device), prepare={"transformer": add_adapter})
    model = placer.components["transformer"]
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    placer.apply("train")
    with pytest.raises(StateError, match="built before `prepare`"):
        step(model, tiny.flux()[1], device, optimizer)
