"""Components that wait off the device. Expected values come from plain modules on the device."""

import contextlib
import copy

import pytest
import simdev
import tiny
import tiny_pipelines
import torch
from diffusers import ControlNetModel, StableDiffusionControlNetPipeline
from peft import LoraConfig, get_peft_model
from support import (
    LORA,
    QUANTISED,
    add_lora,
    allocated,
    devices_of,
    holds,
    hooks_on,
    interrupt_at,
    late_copies,
    loss_of,
    nbytes,
    needs,
    plan,
    quantised_flux,
    same_bits,
    state_of,
    trio,
    values_of,
)
from torch.utils.checkpoint import checkpoint

from placement import Placer, Plan, PlanError, StateError
from placement.cli import main

ON_DEMAND = {"device": "on_demand"}
SAMPLE = dict.fromkeys(("text_encoder", "unet", "vae", "adapter"), ON_DEMAND)
RELEASED = {"text_encoder": {"device": "released"}}


def is_here(module):
    """By its last frozen weight, since the first one and any adapter never leave."""
    *_, (_, last) = (pair for pair in module.named_parameters() if "lora_" not in pair[0])
    return not last.is_cpu


def modules_of(pipe):
    return {n: m for n, m in pipe.components.items() if isinstance(m, torch.nn.Module)}


def with_controlnet():
    base = tiny_pipelines.stable_diffusion()
    controlnet = ControlNetModel.from_unet(base.unet, conditioning_embedding_out_channels=(4, 8))
    for parameter in controlnet.parameters():  # Some start at zero, and would hide a fault.
        torch.nn.init.normal_(parameter, std=0.1)
    parts = base.components | {"controlnet": controlnet}
    return StableDiffusionControlNetPipeline(**parts, requires_safety_checker=False)


def sample(pipe):
    options = {"height": 8, "width": 8, "num_inference_steps": 3, "output_type": "pt"}
    if hasattr(pipe, "controlnet"):
        options["image"] = torch.full((1, 3, 8, 8), 0.5)
    if hasattr(pipe, "transformer"):
        options["max_sequence_length"] = 8
    if hasattr(pipe, "transformer_2"):
        options |= {"height": 16, "width": 16, "num_frames": 5}
    pipe.set_progress_bar_config(disable=True)
    return pipe("a fox", generator=torch.Generator().manual_seed(0), **options)[0].cpu()


def in_eval(pipe):
    for module in modules_of(pipe).values():
        module.eval()
    return pipe


@pytest.mark.parametrize("kind", [*tiny_pipelines.BY_NAME, "controlnet"])
def test_a_plain_call_gives_the_resident_bits_where_the_whole_pipeline_does_not_fit(sim, kind):
    if kind == "wan":
        needs("diffusers", 0, 36)
    make = tiny_pipelines.BY_NAME.get(kind, with_controlnet)
    expected = sample(in_eval(make()).to(sim))
    pipe = make()
    placer = Placer(pipe, plan(sim, {}, phases={"sample": SAMPLE}))
    # Each tensor takes a multiple of 512 bytes there.
    weights = [p for module in modules_of(pipe).values() for p in module.parameters()]
    whole = sum(-(-p.nbytes // 512) * 512 for p in weights)
    with simdev.capacity(allocated() + whole * 97 // 100), late_copies(sim):
        with pytest.raises(torch.OutOfMemoryError):
            sample(make().to(sim))
        with placer.phase("sample"):
            assert pipe.device == sim and not any(map(is_here, modules_of(pipe).values()))
            assert same_bits([sample(pipe), sample(pipe)], [expected] * 2)
            assert [n for n, m in modules_of(pipe).items() if is_here(m)] == ["vae"]
            assert placer.check() == []
    assert all(devices_of(module) == {"cpu"} for module in modules_of(pipe).values())
    assert not hooks_on(pipe.vae)


@pytest.mark.sweep
@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("train", [{}, RELEASED])
@pytest.mark.parametrize("streams", [0, 1])
def test_it_combines_with_streaming_and_release(device, tmp_path, is_lazy, train, streams):
    pipe = in_eval(tiny_pipelines.flux())
    pipe.save_pretrained(tmp_path / "model")
    add_lora(pipe.transformer)
    expected = sample(pipe.to(device))
    encoders = train.get("text_encoder", {}) | {"stream_blocks": 2 * streams}
    train = {"text_encoder": encoders, "unet": {"stream_blocks": 5 * streams}}
    chosen = plan(device, phases={"train": train, "sample": SAMPLE})
    log = tmp_path / "log"
    if is_lazy:
        prepare = {"transformer": add_lora}
        placer = Placer.from_pretrained(tmp_path / "model", chosen, prepare=prepare, log=log)
        pipe = type(pipe).from_pretrained(tmp_path / "model", **placer.components)
    else:  # It is given no loaders.
        pipe = type(pipe).from_pretrained(tmp_path / "model")
        add_lora(pipe.transformer)
        placer = Placer(pipe, chosen, log=log)
    placer.apply("train")
    for _ in range(2):
        before = state_of({"transformer": pipe.transformer})
        with late_copies(device), placer.phase("sample"):
            assert {module.device for module in modules_of(pipe).values()} == {device}
            assert same_bits(sample(pipe), expected)
            is_held = any(map(holds, pipe.text_encoder_2.parameters()))
            assert is_held != ("device" in encoders)
            assert [f for f in placer.check() if f.kind != "workload"] == []
        assert state_of({"transformer": pipe.transformer}) == before
        assert devices_of(pipe.text_encoder_2) == devices_of(pipe.vae) == {"cpu"}
    assert main(["audit", str(log)]) == 0


def test_a_frozen_weight_comes_down_at_most_once(sim):
    pipe = with_controlnet()
    placer = Placer(pipe, plan(sim, {}, phases={"sample": SAMPLE}))
    with placer.phase("sample"), simdev.traffic() as seen:
        sample(pipe), sample(pipe)
    weights = sum(map(nbytes, modules_of(pipe).values()))
    assert seen.h2d_bytes > 4 * weights and 0.9 * weights < seen.d2h_bytes < 1.1 * weights


@pytest.mark.parametrize("kind", QUANTISED)
def test_quantised_weights_come_and_go(device, kind):
    def gradients(is_on_demand):
        (model, forward), (vae, decode) = quantised_flux(kind), tiny.build(tiny.vae)
        train = {"unet": ON_DEMAND, "vae": ON_DEMAND} if is_on_demand else {}
        flags = {"train_unet": True, "train_lora": True}
        placer = Placer({"unet": model, "vae": vae}, plan(device, flags, phases={"train": train}))
        placer.apply("train")
        for _ in range(2):
            loss_of(forward(model, device)).backward()
            decode(vae, device)
            assert is_here(model) != is_on_demand and placer.check() == []
        return [p.grad.cpu() for p in placer.trainable_parameters()]

    assert same_bits(gradients(True), gradients(False))


def experts(lora, checkpointing):
    (first, forward), (second, _) = (tiny.build(tiny.flux, lora, checkpointing) for _ in range(2))
    torch.nn.init.normal_(second.proj_out.weight)
    return {"transformer": first, "transformer_2": second}, forward


def accumulate(models, forward, device, optimizer, after_each=lambda model: None):
    for order in ((0, 1, 0), (1, 1, 0), (0, 0, 1)):
        for index in order:
            loss = loss_of(forward(models[index], device))  # The last one's is still held.
            loss.backward()
            after_each(models[index])
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("lora", "checkpointing", "state"),
    [
        (True, False, {}),
        (True, True, {"stream_blocks": 3, "offload_activations": True}),
        (False, True, {}),
    ],
)
def test_two_experts_take_turns_and_accumulate(sim, lora, checkpointing, state):
    plain, forward = experts(lora, checkpointing)
    models = [model.to(sim) for model in plain.values()]
    learners = [p for model in models for p in model.parameters() if p.requires_grad]
    accumulate(models, forward, sim, torch.optim.AdamW(learners, foreach=False))

    parts, _ = experts(lora, checkpointing)
    flags = {"train_unet": True, "train_lora": lora}
    placer = Placer(parts, plan(sim, flags, phases={"train": {"unet": ON_DEMAND | state}}))
    placer.apply("train")
    optimizer = torch.optim.AdamW(placer.trainable_parameters(), foreach=False)
    placer.attach(optimizer)

    def only_it_is_here(model):
        assert [is_here(part) for part in parts.values()] == [p is model for p in parts.values()]
        assert [f for f in placer.check() if f.kind != "workload"] == []

    with late_copies(sim):
        accumulate(list(parts.values()), forward, sim, optimizer, only_it_is_here)
    assert same_bits(values_of(parts), values_of(plain))
    moments = {state["exp_avg"].device.type for state in optimizer.state.values()}
    assert moments == ({"sim"} if lora else {"sim", "cpu"})
    with placer.phase("denoise"):  # It is on demand there too, and comes without its state.
        forward(parts["transformer"], sim)
        only_it_is_here(parts["transformer"])
        last = parts["transformer"].proj_out.weight
        assert lora or optimizer.state[last]["exp_avg"].is_cpu


@pytest.mark.parametrize("teacher_first", [True, False])
def test_a_frozen_teacher_visits_and_the_student_stays_for_its_backward(device, teacher_first):
    def run(placed):
        student, forward = tiny.build(tiny.flux, lora=True)
        teacher = tiny.build(tiny.flux)[0]
        torch.nn.init.normal_(teacher.proj_out.weight)
        parts = {"transformer": student, "teacher": teacher}
        if placed:
            train = {"unet": ON_DEMAND, "teacher": {"trainable": "none", "training": False}}
            chosen = plan(device, roles={"teacher": "unet"}, phases={"train": train})
            Placer(parts, chosen).apply("train")  # The hooks outlive the Placer.
        else:
            student.to(device), teacher.eval().requires_grad_(False).to(device)
        optimizer = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad])
        for _ in range(3):
            outputs = {}
            for model in (teacher, student) if teacher_first else (student, teacher):
                outputs[model] = forward(model, device)
                assert model is teacher or is_here(teacher) != placed
            assert is_here(student)
            (outputs[student] - outputs[teacher]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return values_of(parts)

    assert same_bits(run(True), run(False))


@pytest.fixture
def visiting(device):
    """A UNet with a LoRA, a VAE and an encoder, all on demand in `train`."""
    parts, forward = trio()
    flags = {"train_unet": True, "train_lora": True}
    train = dict.fromkeys(parts, ON_DEMAND)
    placer = Placer(parts, plan(device, flags, phases={"train": train}))
    placer.apply("train")

    def decode(latents=None):
        latents = torch.ones(1, 4, 4, 4, device=device) if latents is None else latents
        return parts["vae"].decode(latents).sample

    return placer, parts, lambda: forward(parts["unet"], device), decode


def test_it_stays_exactly_as_long_as_a_backward_can_need_it(visiting):
    placer, parts, denoise, decode = visiting
    unet, vae = parts["unet"], parts["vae"]
    output = denoise()
    placer.attach(torch.optim.SGD(placer.trainable_parameters()))
    decode()
    assert is_here(unet)
    del output  # Its graph is dropped.
    decode()
    assert not is_here(unet)
    loss = loss_of(decode(denoise()))  # The frozen VAE carries gradients too.
    for retains in (True, False):
        loss.backward(retain_graph=retains)
        parts["text_encoder"](torch.ones(1, 2, dtype=int, device=unet.device))
        assert is_here(unet) == is_here(vae) == retains


@pytest.mark.parametrize("way", ["inside a PeftModel", "a deep layer", "reentrant checkpoint"])
def test_it_stays_for_its_backward_whichever_way_it_was_entered(sim, way):
    def gradient(is_placed):
        parts, forward = trio()
        unet, vae = parts["unet"], parts["vae"]
        if way == "inside a PeftModel":
            config = LoraConfig(target_modules=["conv1"], init_lora_weights=False)
            parts["vae"] = get_peft_model(vae, config)
        if is_placed:
            Placer(parts).apply(dict.fromkeys(parts, ON_DEMAND))
        else:
            unet.to(sim), vae.to(sim)

        def run(scale):
            if way == "a deep layer":
                output = vae.decoder.conv_in(scale * torch.ones(1, 4, 4, 4, device=sim))
            else:
                output = vae.decode(scale * torch.ones(1, 4, 4, 4, device=sim)).sample
            return loss_of(output) + loss_of(forward(unet, sim))

        scale = torch.ones(1, device=sim, requires_grad=True)
        is_checkpointed = way == "reentrant checkpoint"
        (checkpoint(run, scale, use_reentrant=True) if is_checkpointed else run(scale)).backward()
        if is_placed:
            parts["text_encoder"](torch.ones(1, 2, dtype=int, device=sim))
            assert not is_here(unet) and not is_here(vae)
        return scale.grad.cpu()

    assert same_bits(gradient(True), gradient(False))


def test_a_call_that_ctrl_c_cut_short_keeps_nobody_here(visiting):
    _, parts, denoise, decode = visiting

    def interrupt(*_):
        raise KeyboardInterrupt

    with parts["unet"].mid_block.register_forward_hook(interrupt), torch.no_grad():
        with pytest.raises(KeyboardInterrupt):
            denoise()
        decode()
    assert not is_here(parts["unet"])


def test_a_cast_while_it_waits_released_holds(device, tmp_path):
    tiny.build(tiny.vae)[0].half().save_pretrained(tmp_path)
    vae = tiny.build(tiny.vae)[0].half()
    phases = {"train": {"vae": {"device": "released"}}, "sample": SAMPLE}
    placer = Placer({"vae": vae}, plan(device, {}, phases=phases), loaders={"vae": tmp_path})
    latents = torch.ones(1, 4, 4, 4, device=device)
    expected = copy.deepcopy(vae).float().to(device).decode(latents).sample
    with placer.phase("sample"):
        assert same_bits(vae.float().decode(latents).sample, expected.detach())
        vae.half()
    placer.apply("train")
    assert not any(map(holds, vae.parameters()))


def test_any_layer_brings_its_component(visiting, device):
    _, parts, *_ = visiting
    layer = tiny.text_model(parts["text_encoder"]).encoder.layers[1].mlp.fc1
    expected = torch.nn.functional.linear(torch.ones(16), layer.weight, layer.bias)
    torch.testing.assert_close(layer(torch.ones(16, device=device)).cpu(), expected)


def test_one_that_calls_another_stays_meanwhile(visiting):
    _, parts, denoise, decode = visiting
    with torch.no_grad():
        expected = denoise()
        layer, decoded = parts["unet"].mid_block.attentions[0], []
        layer.register_forward_hook(lambda *_: decoded.append(decode()))
        assert same_bits(denoise(), expected) and len(decoded) == 1


@pytest.mark.parametrize("layer", ["time_proj", "time_embedding"])  # The first has no weights.
def test_a_layer_that_two_share_brings_neither(sim, layer):
    (first, forward), (second, _) = tiny.build(tiny.unet), tiny.build(tiny.unet)
    setattr(second, layer, getattr(first, layer))
    expected = forward(copy.deepcopy(second).to(sim), sim)
    parts = {"unet": first, "unet_2": second}
    with Placer(parts).phase(dict.fromkeys(parts, ON_DEMAND)), torch.no_grad():
        for called in (first, second) * 2:
            output = forward(called, sim)
            assert [is_here(part) for part in parts.values()] == [called is first, called is second]
    assert same_bits(output, expected)


def test_a_write_is_kept_wherever_the_weight_is(visiting):
    _, parts, denoise, decode = visiting
    weight = parts["vae"].decoder.conv_out.weight
    expected = weight.detach().clone() + 1 + 1 + 1 + 1
    for call in (decode, denoise) * 2:
        with torch.inference_mode():
            call()
        weight.data.add_(1)
    assert same_bits(weight.detach().cpu(), expected)


def test_a_snapshot_records_who_is_visiting_and_close_parks_them_whole(visiting):
    placer, parts, denoise, decode = visiting
    decode()
    before, saved = state_of(parts), placer.save()
    for phase in ("train", "sample", "unload"):
        with placer.phase(phase), torch.no_grad():
            assert phase == "unload" or denoise() is not None
        assert state_of(parts) == before
    denoise()
    placer.restore(saved)
    assert state_of(parts) == before and placer.check() == []
    assert hooks_on(copy.deepcopy(parts["vae"])) and denoise().isfinite().all()
    placer.close()
    assert all(devices_of(part) == {"cpu"} and not hooks_on(part) for part in parts.values())


def test_check_sees_a_waiting_component_that_was_moved(visiting, device):
    placer, parts, *_ = visiting
    parts["vae"].to(device)
    assert placer.check() == [] and not is_here(parts["vae"])
    parts["vae"].decoder.conv_in.bias = torch.nn.Parameter(torch.ones(16, device=device), False)
    assert [(f.kind, f.component) for f in placer.check()] == [("drift", "vae")]
    placer.apply("train")
    assert placer.check() == [] and not is_here(parts["vae"])


@pytest.mark.slow
def test_a_visit_that_fails_anywhere_loses_nothing_and_can_be_made_again(sim, visiting):
    placer, parts, denoise, decode = visiting
    with torch.no_grad():
        expected, values, failures = decode(), values_of(parts), 0
        for nth in range(1, 130, 9):
            denoise()
            with simdev.fail_allocation(nth), contextlib.suppress(torch.OutOfMemoryError):
                failures += 1
                decode()
                failures -= 1
            assert placer.check() == [] and same_bits(decode(), expected)
        where, nth = ("visits.py", "transition.py", "on_demand.py", "mover.py"), 1
        while denoise() is not None and interrupt_at(nth, decode, where):
            assert placer.check() == [] and same_bits(decode(), expected), nth
            nth += 1 + nth // 3
    assert failures > 5 and nth > 1000 and same_bits(values_of(parts), values)


def test_autocasts_copies_leave_with_their_weights(sim):
    parts, forward = trio(lora=False)
    placer, before = Placer(parts), allocated()
    with placer.phase(dict.fromkeys(parts, ON_DEMAND)), torch.autocast("sim", torch.bfloat16):
        forward(parts["unet"], sim)
        parts["text_encoder"](torch.ones(1, 2, dtype=int, device=sim))
        assert allocated() - before < nbytes(parts["unet"]) // 3


def test_what_is_shared_stays_and_so_does_a_first_weight_that_cannot_be_released(device, tmp_path):
    tiny_pipelines.stable_diffusion().save_pretrained(tmp_path)
    pipe = tiny_pipelines.diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    pipe.text_encoder.resize_token_embeddings(60, mean_resizing=False)
    expected = sample(copy.deepcopy(pipe).to(device))
    parts = modules_of(pipe) | {"adapter": pipe.unet.mid_block}
    placer = Placer(parts, plan(device, {}, phases={"train": RELEASED, "sample": SAMPLE}))
    with placer.phase("sample"):
        assert same_bits(sample(pipe), expected) and placer.check() == []
        assert devices_of(pipe.unet.mid_block) == {device.type} and not is_here(pipe.unet)
        first, *rest = pipe.text_encoder.parameters()
        assert (first.device, len(first), sum(holds(p) for p in rest)) == (device, 60, 0)
    placer.apply("sample")
    placer.close()
    with pytest.raises(StateError, match="is released"):
        pipe.text_encoder(torch.ones(1, 2, dtype=int))


def test_what_cannot_be_on_demand_is_refused(device):
    with pytest.raises(PlanError, match=r"optimizer.device' cannot be on_demand.*write cpu"):
        Plan.from_dict({"phases": {"sample": {"optimizer": {"device": "On-Demand"}}}})
    parts, _ = trio()
    with pytest.raises(PlanError, match="nothing could refill it"):
        Placer(parts, plan(device, LORA, phases={"train": RELEASED, "sample": SAMPLE}))
    with pytest.raises(PlanError, match="only as a whole"):
        Placer({"vae": [parts["vae"], parts["unet"]]}).apply(
            {"vae": [ON_DEMAND, {"device": "cpu"}]}
        )
    placer = Placer(parts)
    placer.apply({"vae": ON_DEMAND})
    del placer.components["vae"]
    with pytest.raises(StateError, match="no longer among"):
        parts["vae"].decode(torch.ones(1, 4, 4, 4, device=device))
