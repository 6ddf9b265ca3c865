"""From flags and overlays to the state of each component in each phase."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

import attrs

from placement.plan.roles import DENOISERS, MODULE_ROLES, Roles
from placement.plan.rules import Flags, decide
from placement.plan.state import Place, State, States

_ON_ACCELERATOR = {
    "cache_latents": ("vae",),
    "cache_text": ("text_encoder",),
    "sample": MODULE_ROLES,
    "denoise": (*DENOISERS, "adapter", "lora"),
    "decode": ("vae",),
    "unload": (),
}


@functools.cache
def train_states(
    flags: Flags, outside_lora: bool
) -> tuple[dict[str, State], dict[str, dict[str, str]]]:
    """Each role's state in `train`, and the rule behind each of its keys.

    With `outside_lora`, the LoRA is a component of its own, and its hosts are wholly frozen.
    """
    phase, reasons = decide(Place.ACCELERATOR.value, {**attrs.asdict(flags), "require_grads": True})
    lora_hosts = {
        "unet": flags.train_unet,
        "text_encoder": flags.train_text_encoder,
        "refiner_unet": flags.train_refiner,
    }
    states = {}
    for role, entry in phase.items():
        why = reasons[role]
        why["trainable"] = why.pop("requires_grad", "default")
        selectors = ["all"] if entry.get("requires_grad") else []
        if flags.train_lora and lora_hosts.get(role):
            selectors, why["trainable"] = [] if outside_lora else ["lora"], "train_lora"
        if role == "text_encoder" and flags.train_embedding:
            if not flags.train_text_encoder:
                selectors = ["embedding"]
            elif flags.train_lora:
                selectors.append("embedding")
                why["trainable"] = "train_lora, train_embedding"
        states[role] = State(
            place=Place(entry["device"]), training=entry["training"], trainable=selectors or "none"
        )
    if outside_lora:
        learns = flags.train_lora
        states["lora"] = State(
            place=Place.ACCELERATOR, training=learns, trainable="all" if learns else "none"
        )
        reason = "train_lora" if learns else "runs every step"
        reasons["lora"] = dict.fromkeys(("device", "training", "trainable"), reason)
    return states, reasons


@functools.cache
def standard_states(flags: Flags, phase: str, outside_lora: bool) -> dict[str, State]:
    """Each role's state in a phase, from the flags alone. A new phase has none."""
    if phase == "train":
        return train_states(flags, outside_lora)[0]
    if phase not in _ON_ACCELERATOR:
        return {}
    there = _ON_ACCELERATOR[phase]
    if phase == "cache_text" and flags.train_text_encoder:
        there = (*there, "lora")
    return {
        role: State(place=Place.ACCELERATOR if role in there else Place.HOST, training=False)
        for role in MODULE_ROLES
    }


def overlay_state(roles: Roles, overlay: States, name: str) -> State | None:
    """What an overlay says of a component, by its role and then by its name."""
    state = None
    for key in roles.keys_for(name):
        if key in overlay:
            state = overlay[key].over(state or State())
    return state


def overlaid_states(
    roles: Roles,
    standard: Mapping[str, State],
    overlay: States,
    names: Collection[str],
    train: Mapping[str, State],
) -> dict[str, State]:
    """The state of each addressed component, with what it takes over from `train`."""
    states = {}
    for name in names:
        base, given = standard.get(roles.of(name) or name), overlay_state(roles, overlay, name)
        trained = train.get(name, State())
        if name == "optimizer" and trained.place == Place.HOST:
            base = State(place=Place.HOST)
        if trained.step_on_cpu and not (given and given.step_in_backward):
            base = State(step_on_cpu=True).over(base or State())
        if base is None and given is None and trained.place != Place.EXTERNAL:
            continue
        is_released = _is_released_off_card(given or State(), trained)
        if base and base.place == Place.HOST and is_released:
            base = attrs.evolve(base, place=Place.RELEASED)
        if base and base.place == Place.ACCELERATOR and trained.place == Place.ON_DEMAND:
            base = attrs.evolve(base, place=Place.ON_DEMAND)
        defaults = State(
            stream_blocks=trained.stream_blocks or 0,
            stream_trainable=bool(trained.stream_trainable),
            offload_activations=False,
        )
        state = (given or State()).over((base or State()).over(defaults))
        if Place.EXTERNAL in (trained.place, state.place):
            state = attrs.evolve(
                state, place=Place.EXTERNAL, card=None, stream_blocks=0, disk_blocks=0
            )
        if state.disk_blocks is None:
            count = min(trained.disk_blocks or 0, state.stream_blocks or 0)
            state = attrs.evolve(state, disk_blocks=count)
        if state.place == Place.HOST and state.disk_blocks and not state.learns:
            state = attrs.evolve(state, place=Place.RELEASED)
        if state.place == Place.ON_DEMAND:
            state = attrs.evolve(state, waits=Place.RELEASED if is_released else Place.HOST)
        states[name] = state
    return states


def sharded_state(state: State, train: State) -> State:
    """What FSDP2 makes of a state.

    No checkpoint has a rank's shards, so they are parked and never released. Its offload is set
    once for each block, and takes the weights that learn too.
    """
    if state.place is Place.EXTERNAL:
        return state
    return attrs.evolve(
        state,
        place=Place.HOST if state.place is Place.RELEASED else state.place,
        waits=state.waits and Place.HOST,
        stream_blocks=train.stream_blocks or 0,
        stream_trainable=bool(train.stream_blocks and train.base_learns),
    )


def _is_released_off_card(given: State, trained: State) -> bool:
    """What the phase itself says of a component comes before what `train` does."""
    if given.waits is not None or given.disk_blocks:
        return given.waits_on_disk
    return trained.needs_checkpoint
