"""What `explain()` says beforehand, against what plain PyTorch finds after `apply()`."""

import contextlib
import io
import json

import pytest
import tiny
import tiny_pipelines
import torch
from diffusers import EMAModel
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import LORA, add_lora, loss_of
from torch.testing._internal.distributed.fake_pg import FakeStore

from placement import Placer, Plan
from placement.cli import main
from placement.estimate import catalog
from placement.models.trace_settings import NotTraced

BASE_LAYERS = {"trainable": "*.base_layer.weight"}
FROZEN_BASE = {"requires_grad": False}
HERE, HOST = {"device": "accelerator"}, {"device": "cpu"}


@pytest.fixture(autouse=True)
def no_traces(monkeypatch):
    """Activations are not in question here, and each trace would take a second."""

    def refuse(*_):
        raise NotTraced("not needed")

    monkeypatch.setattr(catalog.Model, "trace", refuse)


def states(selectors):
    chosen = st.lists(st.sampled_from(selectors), min_size=1, max_size=2, unique=True)
    learning = st.one_of(
        st.sampled_from([{}, {"trainable": "none"}, FROZEN_BASE, {"requires_grad": True}]),
        chosen.map(lambda chosen: {"trainable": chosen}),
    )
    return st.builds(dict.__or__, st.sampled_from([{}, HERE, HOST]), learning)


UNET = ["all", "lora", "*.base_layer.weight", "*.attn1.to_q.weight", "*.lora_B.*", "conv_in.*"]
ENCODER = ["all", "embedding", "*.q_proj.weight", "*layer_norm*"]
PHASE = st.fixed_dictionaries(
    {},
    optional={
        "unet": states(UNET),
        "vae": states(["all", "decoder.*"]),
        "text_encoder": states(ENCODER),
        "text_encoder_2": states(ENCODER),
    },
)
DTYPES = st.fixed_dictionaries(
    {},
    optional={
        key: st.sampled_from(["fp32", "bf16"])
        for key in ("frozen", "trainable", "vae", "text_encoder_2")
    },
)
FULL = {"train_unet": True}
FLAGS = st.sampled_from([{}, LORA, FULL, FULL | {"train_text_encoder": True}])
SHARING = st.sampled_from(["nothing", "embeddings", "bytes", "everything"])
TOKEN_IDS = {"text_encoder": [1]}


def live_components(sharing):
    first, second = tiny.build(tiny.clip)[0], tiny.build(tiny.clip)[0]
    table = first.get_input_embeddings().weight
    if sharing == "embeddings":
        second.get_input_embeddings().weight = table
    elif sharing == "bytes":
        second.get_input_embeddings().weight.data = table.data
    elif sharing == "everything":
        second = first
    unet, vae = tiny.build(tiny.unet, lora=True)[0], tiny.build(tiny.vae)[0]
    return {"unet": unet, "vae": vae, "text_encoder": first, "text_encoder_2": second}


def bytes_of(tensors):
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def weights_of(module):
    return [*module.parameters(), *module.buffers()]


def assert_agrees(said, components):
    for name, module in components.items():
        component = said["components"][name]
        # A dtype shows as bytes: each cast in these plans halves or doubles them.
        assert component["weight_bytes"] == bytes_of(weights_of(module)), name
        if component["trainable"] is not None:
            learning = sum(p.numel() for p in module.parameters() if p.requires_grad)
            assert component["trainable_parameters"] == learning, name
            assert component["trainable"] != "lora" or learning, name
    everything = [tensor for module in components.values() for tensor in weights_of(module)]
    assert said["memory"]["weights"] == bytes_of(t for t in everything if not t.is_cpu)


def case(flags=LORA, train=None, other=None, dtypes=None, sharing="nothing"):
    parts = {"train": train or {}, "other": other or {}, "dtypes": dtypes or {}}
    return example(flags=flags, sharing=sharing, **parts)


@pytest.mark.slow
@settings(max_examples=50)
@given(flags=FLAGS, train=PHASE, other=PHASE, dtypes=DTYPES, sharing=SHARING)
@case(train={"unet": BASE_LAYERS}, dtypes={"frozen": "bf16"})
@case(train={"unet": FROZEN_BASE}, flags={})
@case(other={"text_encoder_2": HERE}, sharing="embeddings")
@case(other={"text_encoder": HERE}, sharing="everything")
def test_on_live_modules(device, flags, train, other, dtypes, sharing):
    components = live_components(sharing)
    phases = {"train": train, "other": other}
    plan = Plan.from_dict({"device": device, "flags": flags, "dtypes": dtypes, "phases": phases})
    placer = Placer(components, plan, token_ids=TOKEN_IDS)
    said = placer.explain().to_dict()["phases"]
    placer.apply("train")
    assert_agrees(said["train"], components)
    for phase in ("other", "cache_text", "decode"):
        with placer.phase(phase):
            assert_agrees(said[phase], components)


@settings(max_examples=30)
@given(presets=st.lists(PHASE, max_size=3), sharing=SHARING)
@example(presets=[{"unet": HERE | {"trainable": "lora"}}], sharing="nothing")
@example(presets=[{"unet": HERE | FROZEN_BASE}, {"vae": HERE}], sharing="nothing")
def test_with_no_plan(device, presets, sharing):
    components = live_components(sharing)
    placer = Placer(components, token_ids=TOKEN_IDS)
    for preset in presets:
        placer.apply(preset)
    assert_agrees(placer.explain().to_dict()["phases"]["train"], components)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_pipelines.sdxl().save_pretrained(path := tmp_path_factory.mktemp("sdxl"))
    return path


@settings(max_examples=15)
@given(train=PHASE, dtypes=DTYPES)
@example(train={"unet": BASE_LAYERS}, dtypes={"frozen": "bf16"})
@example(train={"unet": FROZEN_BASE}, dtypes={"frozen": "bf16"})
def test_before_a_weight_is_loaded(device, folder, train, dtypes):
    """Here the casts and the LoRA are predicted too, by `explain()` and by the command."""
    # Without its modules, the UNet is known to have a LoRA only if some phase speaks of one.
    phases = {"train": train, "other": {"unet": {"trainable": "lora"}}}
    dtypes = {"trainable": "fp32"} | dtypes  # Or else the LoRA's dtype is up to `prepare`.
    workload = {"lora_rank": 2, "lora_targets": ["to_q", "to_v"]}
    keys = {"flags": LORA, "dtypes": dtypes, "workload": workload, "phases": phases}
    plan = Plan.from_dict({"model": str(folder), "device": device, **keys})
    plan.save(folder / "plan.yaml")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["plan", str(folder / "plan.yaml"), "--json"]) == 0
    placer = Placer.from_pretrained(folder, plan, prepare={"unet": add_lora}, token_ids=TOKEN_IDS)
    answers = [json.loads(printed.getvalue()), placer.explain().to_dict()]
    placer.apply("sample")
    placer.apply("train")
    for answer in answers:
        assert_agrees(answer["phases"]["train"], placer.components)


@pytest.mark.parametrize("glob", ["*.default.weight", "*base*", "*.lora_B.*"])
def test_a_glob_that_only_a_lora_can_match_means_that_there_is_one(device, folder, glob):
    workload = {"lora_rank": 2, "lora_targets": ["to_q", "to_v"]}
    keys = {"flags": LORA, "workload": workload, "phases": {"train": {"unet": {"trainable": glob}}}}
    plan = Plan.from_dict({"device": device, **keys})
    placer = Placer.from_pretrained(folder, plan, prepare={"unet": add_lora})
    before = placer.explain().to_dict()
    placer.apply("sample")
    placer.apply("train")
    assert_agrees(before["phases"]["train"], placer.components)
    said = ["`prepare`" in str(r["notes"]) for r in (before, placer.explain().to_dict())]
    assert said == [True, False]


# Residency: where the weights, the gradients and the state are, under every way of saving memory.

MAKERS = {"unet": tiny.unet, "text_encoder": tiny.clip, "vae": tiny.vae}
BLOCKS = {"unet": 6, "text_encoder": 2}
ON_DEMAND, RELEASED = {"device": "on_demand"}, {"device": "released"}
FROZEN = {"trainable": "none", "training": False}


@st.composite
def runs(draw):
    """The keys of a plan that a Placer accepts, and the number of ranks."""
    ranks = draw(st.sampled_from([1, 1, 2]))
    flags = draw(st.sampled_from([LORA, FULL, FULL | {"train_text_encoder": True}]))
    learners = ["unet", "text_encoder"] if flags.get("train_text_encoder") else ["unet"]
    train, other = {}, {}
    for name in MAKERS:
        places = [HERE, ON_DEMAND] if name in learners else [HERE, ON_DEMAND, HOST, RELEASED]
        train[name] = dict(draw(st.sampled_from(places)))
        other[name] = dict(draw(st.sampled_from([{}, HERE, ON_DEMAND, HOST, RELEASED])))
        if other[name] == RELEASED or draw(st.sampled_from([False, False, True])):
            other[name] |= FROZEN
        if name not in learners and draw(st.booleans()):
            train[name]["waits"] = "released"
        is_fine_tuned = name in learners and flags is not LORA
        may_stream = name in BLOCKS and not (is_fine_tuned and ranks > 1)
        if may_stream and draw(st.booleans()):
            train[name] |= {"stream_blocks": BLOCKS[name], "stream_trainable": is_fine_tuned}
            if not is_fine_tuned and draw(st.booleans()):
                train[name]["disk_blocks"] = draw(st.integers(1, BLOCKS[name]))
        elif may_stream and other[name].get("trainable") == "none":
            other[name]["stream_blocks"] = BLOCKS[name]
    if flags is FULL and "stream_blocks" not in train["unet"] and draw(st.booleans()):
        train["unet"]["trainable"] = draw(st.sampled_from(["conv_in.*", "*.attn1.*"]))
    for phase in (train, other):
        for name in ("optimizer", "ema"):
            phase[name] = dict(draw(st.sampled_from([{}, {}, HOST, HERE])))
    # The estimate counts a LoRA's few gradients in full, also if it is stepped in backward.
    if ranks == 1 and flags is not LORA and draw(st.booleans()):
        train["optimizer"]["step_in_backward"] = other["optimizer"]["step_in_backward"] = True
    return {"flags": flags, "phases": {"train": train, "other": other}}, ranks


@contextlib.contextmanager
def process_group(ranks):
    """This process is the first of them. A transition uses no collective, so no other need run."""
    if ranks == 1:
        yield
        return
    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    files = {name: tmp_path_factory.mktemp(name) / "model.safetensors" for name in MAKERS}
    for name, file in files.items():
        save_file(tiny.build(MAKERS[name])[0].state_dict(), file)
    return files


def by_side(tensors):
    """The bytes on the device and on the host, as they are stored. A released tensor has none."""
    with torch._C.DisableTorchFunctionSubclass():
        sizes = [(tensor.is_cpu, tensor.nbytes) for tensor in tensors]
    return tuple(sum(n for is_cpu, n in sizes if is_cpu == wanted) for wanted in (False, True))


class Trainer:
    """An ordinary script, which says where plain PyTorch finds its tensors."""

    def __init__(self, plan, device, checkpoints):
        built = {
            n: tiny.build(MAKERS[n], lora=n == "unet" and plan.flags.train_lora) for n in MAKERS
        }
        self.models = {name: model for name, (model, _) in built.items()}
        self.forwards = {name: forward for name, (_, forward) in built.items()}
        self.device, self.placer = device, Placer(self.models, plan, loaders=checkpoints)

    def call(self, name):
        return self.forwards[name](self.models[name], self.device)

    def learners(self):
        return [n for n, m in self.models.items() if any(p.requires_grad for p in m.parameters())]

    def step(self):
        self.placer.apply("train")
        parameters = self.placer.trainable_parameters()
        self.optimizer, self.ema = torch.optim.AdamW(parameters), EMAModel(parameters)
        self.placer.attach(self.optimizer)
        self.placer.attach(self.ema, parameters)
        sum(loss_of(self.call(name)) for name in self.learners()).backward()
        self.optimizer.step()

    def measure(self):
        weights = [tensor for model in self.models.values() for tensor in weights_of(model)]
        with torch._C.DisableTorchFunctionSubclass():
            gradients = [weight.grad for weight in weights if weight.grad is not None]
        moments = [
            s[key] for s in self.optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")
        ]
        return [by_side(each) for each in (weights, gradients, moments + self.ema.shadow_params)]

    def turns(self, said):
        """What `measure` finds while each on-demand component has its turn."""
        places = {name: component["device"] for name, component in said["components"].items()}
        visitors = [n for n in ("text_encoder", "unet", "vae") if places[n] == "on_demand"]
        running = [name for name in self.learners() if places[name] in ("accelerator", "on_demand")]
        graphs = []
        if "text_encoder" in running and any(self.models[name].training for name in running):
            graphs.append(self.call("text_encoder"))  # It stays for its backward.
        for name in visitors:
            with torch.no_grad():
                self.call(name)
            yield self.measure()
        if not visitors:
            yield self.measure()


def assert_residency_agrees(said, trainer, ranks):
    turns, memory = list(trainer.turns(said)), said["memory"]
    buckets = 2 if ranks > 1 else 1  # DDP will hold the gradients a second time.
    on_device = [(w[0], buckets * g[0], s[0]) for w, g, s in turns]
    assert (memory["weights"], memory["gradients"], memory["optimizer"]) == max(on_device, key=sum)
    # The estimate also has the copies of what is on the device, and no buffer that a file lacks.
    on_host = max(w[1] + buckets * g[1] + s[1] for w, g, s in turns)
    buffers = sum(buffer.nbytes for m in trainer.models.values() for buffer in m.buffers())
    least = max(sum(host for _, host in turn) for turn in turns)
    from_disk = [each for each in said["components"].values() if each["disk_blocks"]]
    stages = sum(each["weight_bytes"] for each in from_disk)  # More than two blocks.
    assert least - buffers <= memory["host"] <= on_host + memory["weights"] + stages


def run_of(flags, train, other=None, ranks=1):
    return example(run=({"flags": flags, "phases": {"train": train, "other": other or {}}}, ranks))


STREAMED = {"stream_blocks": BLOCKS["unet"]}
IN_BACKWARD = {"optimizer": {"step_in_backward": True}}


@pytest.mark.slow
@settings(max_examples=20)
@given(run=runs())
@run_of(LORA, {"unet": STREAMED, "text_encoder": RELEASED}, {"vae": ON_DEMAND}, ranks=2)
@run_of(FULL, {"unet": STREAMED | {"stream_trainable": True}})
@run_of(FULL, {"unet": STREAMED | {"stream_trainable": True}, **IN_BACKWARD}, IN_BACKWARD)
@run_of(LORA, {"unet": STREAMED | {"disk_blocks": 4}}, {"unet": ON_DEMAND, "vae": ON_DEMAND})
@run_of(FULL, {"unet": ON_DEMAND, "vae": ON_DEMAND}, {"unet": HOST}, ranks=2)
def test_residency(device, checkpoints, run):
    keys, ranks = run
    plan = Plan.from_dict({"device": device, "workload": {"ema": True}, **keys})
    with process_group(ranks):
        trainer = Trainer(plan, device, checkpoints)
        said = trainer.placer.explain().to_dict()["phases"]
        trainer.step()
        assert_residency_agrees(said["train"], trainer, ranks)
        for phase in ("other", "sample", "decode"):
            with trainer.placer.phase(phase), torch.enable_grad():
                assert_residency_agrees(said[phase], trainer, ranks)
        trainer.placer.close()
