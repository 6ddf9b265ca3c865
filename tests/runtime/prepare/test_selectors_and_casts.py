import json

import diffusers
import pytest
import tiny
import torch
import transformers
from peft import LoKrConfig, LoraConfig, get_peft_model, inject_adapter_in_model
from support import add_lora, needs, on, plan, quantise, state_of, trio

from placement import Placer, Plan, StateError


def learning(module, state, **options):
    Placer({"text_encoder": module}, **options).apply({"text_encoder": state})
    return {name for name, p in module.named_parameters() if p.requires_grad}


def test_lora_means_the_active_adapters_of_any_kind():
    clip, _ = tiny.build(tiny.clip)
    config = LoraConfig(r=2, target_modules=["v_proj"])
    inject_adapter_in_model(config, clip, "idle")
    config = LoKrConfig(r=2, target_modules=["q_proj"], modules_to_save=["final_layer_norm"])
    inject_adapter_in_model(config, clip, "live")
    for layer in tiny.text_model(clip).encoder.layers:
        layer.self_attn.v_proj.set_adapter("live")
    names = learning(clip, {"trainable": "lora"})
    assert names == {name for name, _ in clip.named_parameters() if ".live" in name}
    assert any("modules_to_save" in name for name in names) and any("lokr" in n for n in names)


def test_globs_match_names_from_before_and_after_injection():
    clip = add_lora(tiny.build(tiny.clip)[0], ["q_proj"])
    state = {"trainable": ["*.0.self_attn.q_proj.bias", "embedding"]}
    names = learning(clip, state, token_ids={"text_encoder": [3]})
    assert {name.removeprefix("text_model.") for name in names} == {
        "embeddings.token_embedding.weight",
        "encoder.layers.0.self_attn.q_proj.base_layer.bias",
    }


def test_all_follows_an_overridden_parameters():
    class Adapter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)

        def parameters(self, recurse=True):
            return self.head.parameters()

    assert learning(Adapter(), {"trainable": "all"}) == {"head.weight", "head.bias"}


def test_a_role_needs_a_match_in_one_member_only():
    parts = {"text_encoder": tiny.build(tiny.clip, True)[0], "text_encoder_2": tiny.clip()[0]}
    placer = Placer(parts)
    placer.apply({"text_encoder": {"trainable": "lora"}})
    assert placer.trainable_parameters() and not placer.trainable_parameters("text_encoder_2")


def test_quantised_weights_cannot_learn(device):
    parts = {"unet": quantise(tiny.build(tiny.flux)[0], "int8")}
    before = state_of(parts)
    with pytest.raises(StateError, match="is quantised"):
        Placer(parts).apply({"unet": on(device, requires_grad=True)})
    assert state_of(parts) == before


def dtypes_of(module):
    return {(p.dtype, "lora_" in name) for name, p in module.named_parameters()}


def test_casts_are_made_once_and_keep_the_parameter_objects(device):
    parts, _ = trio()
    before = list(parts["unet"].parameters())
    dtypes = {"frozen": "fp16", "trainable": "fp32", "vae": "bf16"}
    placer = Placer(parts, plan(device, dtypes=dtypes))
    assert dtypes_of(parts["unet"]) == {(torch.float16, False), (torch.float32, True)}
    assert (parts["vae"].dtype, parts["text_encoder"].dtype) == (torch.bfloat16, torch.float16)
    assert list(map(id, before)) == list(map(id, parts["unet"].parameters()))
    parts["vae"].float()
    placer.apply("sample")
    placer.components["vae"] = torch.compile(parts["vae"])
    assert parts["vae"].dtype == torch.float32


def test_an_encoder_whose_embeddings_learn_stays_in_the_trainable_dtype():
    parts, _ = trio(lora=False)
    chosen = Plan.load("sd15-textual-inversion", device="cpu")
    Placer(parts, chosen, token_ids={"text_encoder": [7]})
    assert dtypes_of(parts["text_encoder"]) == {(torch.float32, False)}
    assert dtypes_of(parts["unet"]) == {(torch.bfloat16, False)}


def test_buffers_quantised_weights_and_fp32_modules_are_never_cast():
    config = transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, d_kv=4, num_layers=1)
    sd3 = diffusers.SD3Transformer2DModel(
        8, num_layers=1, num_attention_heads=1, pos_embed_max_size=4
    )
    import bitsandbytes as bnb

    packed = bnb.nn.Linear4bit(64, 64, quant_storage=torch.float32).to("cpu")
    parts = {"text_encoder": transformers.T5EncoderModel(config), "unet": sd3, "vae": packed}
    Placer(parts, plan("cpu", {}, dtypes={"frozen": "fp16"}))
    full = [n for n, p in parts["text_encoder"].named_parameters() if p.dtype == torch.float32]
    assert full == ["encoder.block.0.layer.1.DenseReluDense.wo.weight"]
    assert sd3.pos_embed.pos_embed.dtype == packed.weight.dtype == torch.float32
    assert sd3.proj_out.weight.dtype == torch.float16


@pytest.mark.parametrize("bias", ["all", "lora_only"])
@pytest.mark.parametrize("wrap", [inject_adapter_in_model, lambda c, m: get_peft_model(m, c)])
def test_lora_includes_the_biases_that_peft_trains(bias, wrap):
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], bias=bias)
    clip = wrap(config, tiny.build(tiny.clip)[0])
    expected = {name for name, p in clip.named_parameters() if p.requires_grad}
    assert any(name.endswith(".bias") for name in expected)
    assert learning(clip, {"requires_grad": False}) == expected
    assert learning(clip.requires_grad_(False), {"trainable": "lora"}) == expected
    placer = Placer({"unet": clip}, plan("cpu"))
    said = placer.explain().to_dict()["phases"]["train"]["components"]["unet"]
    assert said["trainable_parameters"] == sum(clip.get_parameter(n).numel() for n in expected)


def t5():
    config = transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, d_kv=4, num_layers=1)
    return transformers.T5EncoderModel(config)


def wan():
    needs("diffusers", 0, 36)
    return diffusers.WanTransformer3DModel(num_attention_heads=1, ffn_dim=8, num_layers=1)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("make", [t5, wan])
def test_what_stays_in_fp32_is_what_the_models_own_loader_leaves_so(tmp_path, make, dtype):
    def dtypes(module):
        return {name: p.dtype for name, p in module.named_parameters()}

    model, chosen = make(), plan("cpu", {}, dtypes={"frozen": dtype})
    model.save_pretrained(tmp_path / "text_encoder")
    index = {"text_encoder": [type(model).__module__.split(".")[0], type(model).__name__]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    half = torch.bfloat16 if dtype == "bf16" else torch.float16
    expected = dtypes(type(model).from_pretrained(tmp_path / "text_encoder", torch_dtype=half))
    lazy = Placer.from_pretrained(tmp_path, chosen)
    lazy.apply("cache_text")
    assert dtypes(lazy.components["text_encoder"]) == expected
    assert dtypes(Placer({"text_encoder": model}, chosen).components["text_encoder"]) == expected


def test_a_peft_config_that_is_not_pefts():
    layer = torch.nn.Linear(2, 2)
    layer.peft_config = None
    assert learning(layer, {"requires_grad": False}) == set()
