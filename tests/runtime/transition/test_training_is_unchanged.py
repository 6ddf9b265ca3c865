"""A run with phases ends bit for bit where one without the library does."""

import pytest
import tiny
import tiny_pipelines
import torch
from diffusers import ControlNetModel
from support import LORA, add_lora, late_copies, loss_of, plan, same_bits, step, trio, values_of

from placement import Placer

CACHED = {"cached_latents": True, "unload_text_encoder": True}
RUNS = {
    "lora": LORA,
    "full": {"train_unet": True, **CACHED},
    "controlnet": {"train_adapter": True, **CACHED},
    "refiner": {"train_refiner": True, "train_lora": True, **CACHED},
}


def setting(kind):
    pipe = tiny_pipelines.stable_diffusion()
    parts = {name: getattr(pipe, name) for name in ("unet", "vae", "text_encoder")}
    learner = pipe.unet
    if kind == "controlnet":
        options = {"conditioning_embedding_out_channels": (4, 8)}
        learner = parts["controlnet"] = ControlNetModel.from_unet(pipe.unet, **options)
    if kind == "refiner":
        learner = parts["refiner"] = tiny_pipelines.stable_diffusion().unet
    if RUNS[kind].get("train_lora"):
        add_lora(learner, lora_dropout=0.2)
    return pipe, parts, learner


def predict(parts, device):
    inputs = (tiny.noise(1, 4, 8, 8, device=device), 5, tiny.noise(1, 3, 32, device=device))
    if "controlnet" not in parts:
        return parts.get("refiner", parts["unet"])(*inputs).sample
    image = tiny.noise(1, 3, 16, 16, device=device)
    down, middle = parts["controlnet"](*inputs, image, return_dict=False)
    extra = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
    return parts["unet"](*inputs, **extra).sample


def picture(pipe):
    options = {"num_inference_steps": 2, "height": 16, "width": 16, "output_type": "pt"}
    return pipe("a cat", generator=torch.Generator().manual_seed(0), **options).images.cpu()


@pytest.mark.parametrize("kind", RUNS)
def test_sampling_midway(device, kind):
    _, parts, learner = (made := setting(kind))
    for module in parts.values():
        module.to(device).train(module is learner)
        if module is not learner:
            module.requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in learner.parameters() if p.requires_grad])
    torch.manual_seed(2)
    for number in range(4):
        step(parts, predict, device, optimizer)
        if number == 1:
            learner.eval()
            expected_picture = picture(made[0])
            learner.train()
    expected = values_of(parts)

    pipe, parts, _ = setting(kind)
    start = values_of(parts)
    placer = Placer(parts, plan(device, RUNS[kind]))
    with late_copies(device):
        placer.apply("train")
        optimizer = torch.optim.AdamW(placer.trainable_parameters())
        placer.attach(optimizer)
        torch.manual_seed(2)
        for number in range(4):
            step(parts, predict, device, optimizer)
            if number == 1:
                with placer.phase("sample"):
                    assert same_bits(picture(pipe), expected_picture)
            for phase in ("cache_text", "denoise", "decode"):
                with placer.phase(phase):
                    pass
    assert same_bits(values_of(parts), expected)
    assert any(not torch.equal(start[key], expected[key]) for key in start)


def test_gradients_accumulated_before_a_phase_survive_it(device):
    results = []
    for interrupted in (False, True):
        parts, forward = trio()
        placer = Placer(parts, plan(device))
        placer.apply("train")
        for _ in range(2):
            loss_of(forward(parts["unet"], device)).backward()
            if interrupted:
                with placer.phase("unload"):
                    assert all(p.grad.is_cpu for p in placer.trainable_parameters())
        results.append(values_of(parts))
    assert same_bits(*results)


def test_an_fp16_lora_run_survives_validation_under_a_gradient_scaler(device):
    parts, forward = trio()
    placer = Placer(parts, plan(device, dtypes={"frozen": "fp16", "trainable": "fp32"}))
    placer.apply("train")
    optimizer = torch.optim.AdamW(placer.trainable_parameters())
    scaler = torch.amp.GradScaler(device.type, init_scale=8)
    dtypes = [p.dtype for p in parts["unet"].parameters()]
    for _ in range(2):
        before = values_of(parts)
        with torch.autocast(device.type, torch.float16):
            # Casts cached under no_grad would cut the next forward off from its weights.
            with placer.phase("sample"):
                forward(parts["unet"], device)
            loss = loss_of(forward(parts["unet"], device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert any(not torch.equal(value, before[key]) for key, value in values_of(parts).items())
    assert [p.dtype for p in parts["unet"].parameters()] == dtypes and placer.check() == []
    parts["unet"].half()
    assert [(f.kind, f.component) for f in placer.check()] == [("drift", "unet")]


def test_compile_does_not_recompile_after_a_round_trip(device):
    graphs = []
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
    placer = Placer({"unet": model}, plan(device, {"train_unet": True}))
    placer.apply("train")
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.compiler.set_stance("default"):
        first = compiled(torch.ones(8, device=device))
        with placer.phase("unload"):
            pass
        assert same_bits(compiled(torch.ones(8, device=device)), first) and len(graphs) == 1
