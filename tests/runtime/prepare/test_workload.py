"""`workload.apply`. Expected values come from the libraries' own quantisers and switches."""

import copy
import sys

import diffusers
import narrow
import pytest
import tiny
import tiny_pipelines
import torch
from peft import LoKrConfig, LoraConfig, inject_adapter_in_model
from support import add_lora, gradients_of, holds, needs, plan, python, same_bits, state_of, trio

from placement import Placer, PlanError

METHODS = ["fp8", "nf4", "int8"]


def applying(device, flags=None, **workload):
    keys = {key: workload.pop(key) for key in ("dtypes", "phases") if key in workload}
    return plan(
        device,
        *([flags] if flags is not None else []),
        workload={"apply": True, **workload},
        **keys,
    )


def payloads(model):
    """The bytes of each linear layer, apart from a LoRA's own."""
    found = {}
    for path, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and "lora_" not in path:
            weight = layer.weight
            if hasattr(weight, "qdata"):
                parts = [weight.qdata.view(torch.uint8), weight.scale]
            elif hasattr(weight, "SCB"):
                parts = [weight.data, layer.state.SCB if weight.SCB is None else weight.SCB]
            elif hasattr(weight, "quant_state"):
                parts = [weight.data, weight.quant_state.absmax, weight.quant_state.code]
            else:
                parts = [weight.data]
            found[path.removesuffix(".base_layer")] = [part.cpu() for part in parts]
    return found


def by_the_library(model, method):
    model = copy.deepcopy(model).bfloat16()
    if method == "nf4":  # `narrow` would load the weights into an fp32 layer, with the same values.
        model = model.float()
    narrow.quantise(model, method)
    return payloads(model)


@pytest.fixture(params=METHODS)
def method(request):
    if request.param == "fp8":
        pytest.importorskip("torchao")
    return request.param


def test_loading_quantises_as_the_library_does_and_again_after_a_release(sim, tmp_path, method):
    pipe = tiny_pipelines.flux()
    config = pipe.text_encoder_2.config
    config.d_ff = 8192  # This is large enough to be quantised in pieces.
    pipe.text_encoder_2 = type(pipe.text_encoder_2)(config)
    pipe.save_pretrained(tmp_path)
    chosen = applying(
        sim,
        quantize={"unet": method, "text_encoder_2": method},
        dtypes={"frozen": "bf16", "trainable": "fp32"},
        phases={"train": {"text_encoder": {"device": "released"}, "unet": {"stream_blocks": 4}}},
    )
    placer = Placer.from_pretrained(tmp_path, chosen, prepare={"transformer": add_lora})
    encoder, transformer = (placer.components[n] for n in ("text_encoder_2", "transformer"))
    expected = by_the_library(pipe.text_encoder_2, method)
    if method == "nf4":
        expected |= {k: [v[0].bfloat16()] for k, v in expected.items() if k.endswith(".wo")}
    placer.apply("train")
    assert same_bits(payloads(transformer), by_the_library(pipe.transformer, method))
    for _ in range(2):
        with placer.phase("cache_text"):
            assert encoder(torch.ones(1, 4, dtype=int, device=sim))[0].isfinite().all()
            assert same_bits(payloads(encoder), expected)
        assert not any(map(holds, encoder.parameters()))
    assert placer.check() == []
    said = placer.explain().to_dict()["phases"]["train"]["components"]["transformer"]
    assert said["weight_bytes"] < sum(p.nbytes for p in pipe.transformer.parameters())


def test_a_quantised_encoder_comes_back_from_every_release(sim, tmp_path, method):
    encoder = tiny.build(tiny.clip)[0].bfloat16()
    encoder.save_pretrained(tmp_path)
    expected = by_the_library(encoder, method)
    phases = {"train": {"text_encoder": {"device": "released"}}}
    chosen = applying(sim, {}, quantize={"text_encoder": method}, phases=phases)
    placer = Placer({"text_encoder": encoder}, chosen, loaders={"text_encoder": tmp_path})
    placer.apply("train")
    for _ in range(3):  # The later releases use the first one's proof.
        with placer.phase("cache_text"):
            encoder(torch.ones(1, 4, dtype=int, device=sim))
            assert same_bits(payloads(encoder), expected)


def test_a_prepare_that_needs_plain_weights_is_told_the_way_out(device, tmp_path, method):
    pipe = tiny_pipelines.flux()
    pipe.save_pretrained(tmp_path)
    config = LoraConfig(target_modules=["to_q"], modules_to_save=["x_embedder"])
    chosen = applying(device, quantize={"unet": method})
    for prepare, way_out in (
        (lambda model: model.load_state_dict(pipe.transformer.state_dict()), "pass loaders="),
        (lambda model: model.add_adapter(config), "as modules_to_save does"),
    ):
        placer = Placer.from_pretrained(tmp_path, chosen, prepare={"transformer": prepare})
        with pytest.raises(Exception, match=way_out):
            placer.apply("train")


def test_a_lora_from_before_quantising_is_one_from_after(device, method):
    models = []
    for is_before in (True, False):
        model, forward = tiny.build(tiny.flux)
        if is_before:
            add_lora(model)
        placer = Placer({"unet": model}, applying(device, {}, quantize={"unet": method}))
        if not is_before:
            add_lora(model)
        placer.apply({"unet": {"device": "accelerator", "trainable": "lora"}})
        gradients = gradients_of(model, forward, device)
        placer.apply("unload")
        unmerged = payloads(model)
        wrappers = [layer for layer in model.modules() if hasattr(layer, "base_layer")]
        for wrapper in wrappers:
            wrapper.merge()
        with pytest.raises(AssertionError):
            same_bits(unmerged, payloads(model))
        models.append(([type(wrapper) for wrapper in wrappers], gradients, payloads(model)))
    (classes, *before), (others, *after) = models
    assert classes == others and classes[0].__name__ != "Linear" and same_bits(before, after)


PEAK = """
import sys, torch, placement
from peft import LoraConfig
torch.compiler.set_stance("force_eager")
def status(key):
    line = next(line for line in open("/proc/self/status") if line.startswith(key))
    return int(line.split()[1]) * 1024
def load(folder, method):
    flags = {"train_unet": True, "train_lora": True}
    workload = {"apply": True, "quantize": {"unet": method}}
    plan = placement.Plan.from_dict({"device": "cpu", "flags": flags, "workload": workload})
    prepare = {"transformer": lambda m: m.add_adapter(LoraConfig(r=2, target_modules=["to_q"]))}
    placement.Placer.from_pretrained(folder, plan, prepare=prepare).apply("train")
for method in sys.argv[3:]:
    load(sys.argv[1], method)  # This brings in the libraries.
    import gc, ctypes; gc.collect(); ctypes.CDLL(None).malloc_trim(0)
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    load(sys.argv[2], method)
    print(status("VmHWM") - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_needs_the_quantised_size_and_three_tensors(tmp_path):
    pytest.importorskip("torchao")
    for name, heads in (("small", 1), ("large", 7)):
        spec = narrow.specs("flux1-dev")["transformer"]
        sizes = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": heads}
        spec = spec._replace(config=spec.config | sizes)
        narrow.write_configs(tmp_path / name, {"transformer": spec})
        model = narrow.build(spec).bfloat16()
        model.save_pretrained(tmp_path / name / "transformer")
    # Unless told not to, glibc keeps up to 64 MiB of what was freed: much, beside a narrow model.
    env = {"MALLOC_MMAP_THRESHOLD_": "131072"}
    result = python("-c", PEAK, tmp_path / "small", tmp_path / "large", *METHODS, env=env)
    assert result.returncode == 0, result.stderr
    count, largest = model.num_parameters(), max(p.nbytes for p in model.parameters())
    for method, peak in zip(METHODS, map(int, result.stdout.split()), strict=True):
        quantised = count * (0.5625 if method == "nf4" else 1)
        assert quantised < peak <= quantised + 3 * largest < 2 * count, (method, peak / largest)


def test_checkpointing_and_tiling_are_turned_on_and_only_by_apply(device):
    flags = {"train_unet": True, "train_text_encoder": True}
    asked = {"gradient_checkpointing": True, "vae_tiling": True}
    for apply in (False, True):
        parts, _ = trio(lora=False)
        placer = Placer(parts, applying(device, flags, **asked, apply=apply))
        placer.apply("train")
        switches = [part.is_gradient_checkpointing for part in parts.values()]
        assert [*switches, parts["vae"].use_tiling] == [apply, False, apply, apply]
        assert len(placer.check()) == (0 if apply else 3)


def test_what_is_already_so_is_left_alone(device):
    parts, _ = trio(lora=False)
    narrow.quantise(parts["unet"], "int8")
    parts["text_encoder"].gradient_checkpointing_enable({"use_reentrant": True})
    before = [*parts["unet"].parameters()]
    flags = {"train_text_encoder": True}
    Placer(parts, applying(device, flags, quantize={"unet": "nf4"}, gradient_checkpointing=True))
    assert list(map(id, parts["unet"].parameters())) == list(map(id, before))
    functions = [
        vars(m).get("_gradient_checkpointing_func") for m in parts["text_encoder"].modules()
    ]
    assert {f.keywords["use_reentrant"] for f in functions if f} == {True}


def cannot_tile(parts, _):
    needs("diffusers", 0, 36)
    parts["vae"] = diffusers.VQModel()


def has_lokr(parts, _):
    inject_adapter_in_model(LoKrConfig(target_modules=["q_proj"]), parts["text_encoder"])


def is_patched(parts, _):
    layer = parts["unet"].time_embedding.linear_1
    layer.forward = layer.forward


@pytest.mark.parametrize(
    ("spoil", "flags", "message"),
    [
        (None, {"train_unet": True}, "would be quantised, and so cannot learn. Train a LoRA"),
        (cannot_tile, None, r"'vae' \(VQModel\) cannot tile. Remove workload.vae_tiling"),
        (has_lokr, None, "only a LoRA can be quantised under. Inject it in"),
        (is_patched, None, "a replaced forward, which nf4 would lose"),
        (
            lambda parts, _: parts.update(
                unet=add_lora(torch.nn.ModuleDict({"to_q": torch.nn.Linear(2, 2)}))
            ),
            None,
            "no switch for gradient checkpointing. Set",
        ),
        (
            lambda _, patch: patch.setitem(sys.modules, "bitsandbytes", None),
            None,
            r"pip install 'diffusion-placement\[bitsandbytes\]'",
        ),
    ],
)
def test_what_cannot_be_applied_is_refused_before_anything_changes(
    device, monkeypatch, spoil, flags, message
):
    parts, _ = trio()
    if spoil:
        spoil(parts, monkeypatch)
    before = state_of(parts)
    asked = {"quantize": {"unet": "nf4", "text_encoder": "nf4"}, "dtypes": {"frozen": "bf16"}}
    chosen = applying(device, flags, **asked, gradient_checkpointing=True, vae_tiling=True)
    with pytest.raises(PlanError, match=message):
        Placer(parts, chosen)
    assert state_of(parts) == before and not getattr(parts["vae"], "use_tiling", False)


def test_a_model_from_a_subfolder_is_released_with_no_loader(device, tmp_path):
    pipe = tiny_pipelines.stable_diffusion()
    pipe.save_pretrained(tmp_path)
    parts = {
        "teacher": type(pipe.unet).from_pretrained(tmp_path, subfolder="unet"),
        "text_encoder": type(pipe.text_encoder).from_pretrained(tmp_path, subfolder="text_encoder"),
        "vae": type(pipe.vae).from_pretrained(tmp_path / "vae"),
    }
    expected = copy.deepcopy({name: part.state_dict() for name, part in parts.items()})
    with Placer(parts).phase({name: {"device": "released"} for name in parts}):
        assert not any(holds(p) for part in parts.values() for p in part.parameters())
    assert same_bits({name: part.state_dict() for name, part in parts.items()}, expected)


def test_an_encoders_checkpointing_recomputes_with_the_scale_of_its_forward(device):
    def gradients(is_placed):
        model, forward = tiny.build(tiny.clip, lora=True)
        layers = [layer for layer in model.modules() if hasattr(layer, "scale_layer")]
        if is_placed:
            flags = {"train_text_encoder": True, "train_lora": True}
            workload = {"apply": True, "gradient_checkpointing": True}
            Placer({"text_encoder": model}, plan(device, flags, workload=workload)).apply("train")

        def scaled(model, device):
            [layer.scale_layer(0.5) for layer in layers]
            output = forward(model, device)[..., :3]
            [layer.unscale_layer() for layer in layers]
            return output

        return gradients_of(model.to(device), scaled, device)

    assert same_bits(gradients(True), gradients(False))


def test_checkpointing_keeps_chromas_mask_in_every_block():
    needs("diffusers", 0, 43)
    found = []
    for checkpointing in (False, True):
        model, forward = narrow.denoiser("chroma")

        def with_a_mask(_, args, kwargs):
            mask = torch.ones_like(kwargs["attention_mask"])
            mask[:, 2:5] = 0
            return args, kwargs | {"attention_mask": mask}

        add_lora(model).register_forward_pre_hook(with_a_mask, with_kwargs=True)
        workload = {"apply": True, "gradient_checkpointing": checkpointing}
        Placer({"transformer": model}, plan("cpu", workload=workload)).apply("train")
        found.append(gradients_of(model, forward, "cpu"))
    assert model.is_gradient_checkpointing and same_bits(*found)
