"""Each habit, under each kind of plan from `fit`, gives plain PyTorch's result or is refused."""

import functools
import random
import tempfile
from pathlib import Path

import pytest
import tiny
import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline
from diffusers import FluxTransformer2DModel as Flux
from habits import HABITS, IN_BACKWARD
from peft import LoraConfig
from support import late_copies, loss_of, plan
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_flatten
from transformers import CLIPTextModel

from placement import Placer, StateError

CACHED = {"train_unet": True, "cached_latents": True, "unload_text_encoder": True}
ON_DEMAND = {name: {"device": "on_demand"} for name in ("transformer", "text_encoder", "vae")}
RELEASED = {name: {"device": "released"} for name in ("text_encoder", "vae")}
STREAMED = {"stream_blocks": 3}
LEARNERS = {"stream_blocks": 3, "stream_trainable": True}
CHECKPOINTED = {"apply": True, "gradient_checkpointing": True}
ON_HOST, STEPS_EARLY = {"device": "cpu"}, {"step_in_backward": True}

# Each has what learns, the phase `train`, and the workload. All sample on demand.
PLANS = {
    "lora on demand": ("lora", {}, CHECKPOINTED),
    "lora streamed": ("lora", RELEASED | {"transformer": STREAMED}, {}),
    "lora offloaded": (
        "lora",
        {"transformer": STREAMED | {"offload_activations": True}},
        CHECKPOINTED,
    ),
    "state on host": ("full", {"optimizer": ON_HOST}, {}),
    "streamed learners": (
        "full",
        RELEASED | {"transformer": LEARNERS, "optimizer": ON_HOST},
        CHECKPOINTED,
    ),
    "in backward": ("full", {"optimizer": STEPS_EARLY}, {}),
    "streamed in backward": (
        "full",
        RELEASED | {"transformer": LEARNERS, "optimizer": STEPS_EARLY},
        CHECKPOINTED,
    ),
}


def pipeline(**components):
    absent = dict.fromkeys(("tokenizer", "tokenizer_2", "text_encoder_2"))
    return FluxPipeline(scheduler=FlowMatchEulerDiscreteScheduler(), **absent, **components)


def add_lora(model):
    torch.manual_seed(1)
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    makers = {"transformer": tiny.flux, "text_encoder": tiny.clip, "vae": tiny.vae}
    components = {name: tiny.build(make)[0] for name, make in makers.items()}
    pipeline(**components).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


class Run:
    """A script's modules, optimizer and everyday calls. With no `kind`, it has no Placer."""

    def __init__(self, model_folder, folder, device, learns, kind=None):
        self.folder, self.device, self.placer = folder, device, None
        if kind is None:
            classes = {"transformer": Flux, "text_encoder": CLIPTextModel, "vae": AutoencoderKL}
            components = {n: cls.from_pretrained(model_folder / n) for n, cls in classes.items()}
            if learns == "lora":
                add_lora(components["transformer"])
            components = {name: module.to(device) for name, module in components.items()}
            components["transformer"].train()
        else:
            _, train, workload = PLANS[kind]
            flags = CACHED | {"train_lora": learns == "lora"}
            fitted = plan(
                device, flags, phases={"train": train, "sample": ON_DEMAND}, workload=workload
            )
            prepare = {"transformer": add_lora} if learns == "lora" else {}
            self.placer = Placer.from_pretrained(model_folder, fitted, prepare=prepare)
            self.placer.apply("train")
            components = self.placer.components
        self.pipe = pipeline(**components)
        self.model, self.encoder, self.vae = (
            self.pipe.transformer,
            self.pipe.text_encoder,
            self.pipe.vae,
        )
        self.learners = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.learners, 0.01, foreach=False)
        if self.placer:
            self.placer.attach(self.optimizer)

    def phase(self, name):
        return self.placer.phase(name) if self.placer else torch.no_grad()

    def loss(self, batch=0, model=None, **options):
        noise = functools.partial(tiny.noise, device=self.device)
        inputs = {"hidden_states": noise(2, 4, 4) + batch, "encoder_hidden_states": noise(2, 3, 16)}
        inputs |= {"pooled_projections": noise(2, 16), "timestep": noise(2).sigmoid()}
        inputs |= {"img_ids": noise(4, 3), "txt_ids": noise(3, 3)}
        return loss_of((model or self.model)(**inputs, **options).sample)

    def finish(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self):
        self.loss().backward()
        self.finish()

    def encode(self, token=5, model=None):
        return (model or self.encoder)(torch.tensor([[0, 3, 4, token, 49]], device=self.device))[0]

    def decode(self):
        return self.vae.decode(tiny.noise(1, 4, 4, 4, device=self.device).to(self.vae.dtype)).sample

    def sample(self):
        return self.encode(), self.loss(), self.decode()

    def weights(self):
        return torch.cat([weight.detach().cpu().flatten() for weight in self.model.parameters()])


def on_the_host(result):
    leaves, _ = tree_flatten(result)
    return [leaf.detach().cpu() if torch.is_tensor(leaf) else leaf for leaf in leaves]


@functools.cache
def plain_outcome(name, learns, model_folder, device):
    """What the habit returns, and the weights at the start, after each step and at the end."""
    folder = Path(tempfile.mkdtemp(prefix="plain", dir=model_folder.parent))
    run = Run(model_folder, folder, device, learns)
    history = [run.weights()]
    with register_optimizer_step_post_hook(lambda *_: history.append(run.weights())):
        result = on_the_host(HABITS[name](run))
    return result, [*history, run.weights()]


def cases():
    """The quick suite has two kinds of plan for each habit, drawn once."""
    draws = random.Random(0)
    for name, habit in HABITS.items():
        kinds = [kind for kind, (learns, *_) in PLANS.items() if habit.only in (None, learns)]
        quick = draws.sample(kinds, 2)
        for kind in kinds:
            yield pytest.param(name, kind, marks=() if kind in quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "kind"), list(cases()))
@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_a_habit_gives_the_plain_result_or_is_refused_in_time(
    sim, model_folder, tmp_path, name, kind
):
    learns = PLANS[kind][0]
    expected, history = plain_outcome(name, learns, model_folder, sim)
    run = Run(model_folder, tmp_path, sim, learns, kind)
    try:
        with late_copies(sim):
            result = on_the_host(HABITS[name](run))
    except StateError:
        if kind not in HABITS[name].refused:
            raise
        # A step in backward is stopped within the first step, when its blocks have been stepped.
        limit = 0.0101 * (1 + len(history)) if kind in IN_BACKWARD else 0
        assert min((run.weights() - then).abs().max() for then in history) <= limit
        return
    assert len(result) == len(expected)
    for found, wanted in zip([*result, run.weights()], [*expected, history[-1]], strict=True):
        assert torch.equal(found, wanted) if torch.is_tensor(wanted) else found == wanted
