"""The wording that the terminal and the page share."""

from __future__ import annotations

from typing import Final

from placement.estimate.result import ComponentResult, Excess, Result
from placement.plan.roles import Roles
from placement.report import speed
from placement.units import format_size

STACK: Final = ("weights", "gradients", "optimizer", "activations", "allowance")
"""What a phase's bar is made of, from left to right."""
_PLACES = {"accelerator": "GPU", "on_demand": "visits"}


def printable(value: object) -> str:
    """Users' text with its control characters spelt out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def place(component: ComponentResult) -> str:
    if component["device"] is None:
        return "stays"
    return _PLACES.get(component["device"], component["device"])


def selectors(component: ComponentResult) -> str:
    trainable = component["trainable"] or "stays"
    return trainable if isinstance(trainable, str) else "+".join(trainable)


def cell(component: ComponentResult) -> list[str]:
    """A component's place and mode, then whatever else is special about it in a phase."""
    lines = [place(component)]
    if component["device"] != "released" and component["training"] is not None:
        lines[0] += " train" if component["training"] else " eval"
    if component["trainable"] not in (None, "none"):
        if component["training"]:
            lines.append(f"learns {selectors(component)}")
        else:
            lines[0] += "*"
    if component["stream_blocks"]:
        lines.append(f"streams {component['stream_blocks']}")
    if component["disk_blocks"]:
        lines.append(f"{component['disk_blocks']} on disk")
    if component["offload_activations"] and component["training"]:
        lines.append("offloads")
    return lines


def subtitle(result: Result) -> str:
    workload, train = result["workload"], result["phases"]["train"]["components"]
    parts = [f"model {result['model']}"] if result["model"] else []
    parts.append(f"device {result['device']}")
    if workload["resolution"]:
        height, width = workload["resolution"]
        parts.append(f"{width}x{height} px")
    if workload["frames"] > 1:
        parts.append(f"{workload['frames']} frames")
    if count := workload["control_images"]:
        parts.append(f"{count} control image{'s' * (count > 1)}")
    sampled, frames = workload["sample_resolution"], workload["sample_frames"]
    if sampled and (sampled, frames) != (workload["resolution"], workload["frames"]):
        length = f" and {frames} frames" if frames > 1 else ""
        parts.append(f"samples of {sampled[1]}x{sampled[0]} px{length}")
    parts.append(f"batch {workload['batch_size']}")
    if workload["gradient_accumulation"] > 1:
        parts.append(f"{workload['gradient_accumulation']} batches per step")
    if any("lora" in (component["trainable"] or "") for component in train.values()):
        parts.append(f"rank {workload['lora_rank']}")
    parts.append(workload["optimizer"])
    if workload["ema"]:
        parts.append("EMA")
    parts.append("checkpointing" if workload["gradient_checkpointing"] else "no checkpointing")
    if workload["vae_tiling"]:
        parts.append("tiled VAE")
    if workload["autocast"]:
        parts.append(f"{workload['autocast']} autocast")
    for key, method in workload["quantize"].items():
        if Roles().addressed(key, train):
            parts.append(f"{key} in {method}")
    if workload["processes"] > 1:
        parts.append(f"{workload['processes']} processes")
    if result["parallel"]:
        parts.append(f"parallel: {result['parallel']}")
    return ", ".join(parts)


def reasons(component: ComponentResult) -> str:
    """Each state of `train` with the rule that decided it, grouped by rule."""
    values = {
        "device": place(component),
        "training": "train mode" if component["training"] else "eval mode",
        "trainable": f"learns {selectors(component)}".replace("learns none", "frozen"),
        "stream_blocks": f"streams {component['stream_blocks'] or 'when it runs'}",
        "disk_blocks": f"{component['disk_blocks'] or 'blocks'} on disk",
        "stream_trainable": "streams what learns"
        if component["stream_trainable"]
        else "keeps what learns",
        "offload_activations": f"offloads {component['offload_activations']}".lower(),
    }
    by_rule: dict[str, list[str]] = {}
    for key, value in values.items():
        if key in component["reasons"]:
            by_rule.setdefault(component["reasons"][key], []).append(value)
    listed = [f"{', '.join(states)} ({rule})" for rule, states in by_rule.items()]
    return "; ".join(listed) or "stays put (no state addresses it)"


def why_not_sized(result: Result) -> list[str]:
    """The notes on what leaves all of a job's memory unknown."""
    return [note for note in result["notes"] if note.startswith("The memory is not known: ")]


def streaming(result: Result) -> list[str]:
    if why_not_sized(result):
        return []
    return [*_streamed(result), *_moving(result), *speed.traffic(result)]


def _streamed(result: Result) -> list[str]:
    """A line for each count of each component. What `train` uploads has a line of its own."""
    train = result["phases"]["train"]
    lines: dict[tuple[str, int], str] = {}
    for phase in (train, *result["phases"].values()):
        for name, c in phase["components"].items():
            if not (c["stream_blocks"] and c["blocks"]):
                continue
            saved = format_size(max(0, c["stream_saved_bytes"] or 0))
            line = (
                f"{name} streams {c['stream_blocks']} of {c['blocks']} blocks, which saves {saved}"
            )
            if phase is not train or train["cost"]["upload_bytes"] is None:
                line += f" and uploads at most {format_size(c['stream_bytes_per_step'])} per call"
            line += "."
            if c["disk_blocks"]:
                line += f" {c['disk_blocks']} of them stay on disk."
            if _streams_learners(c) and train["step_in_backward"]:
                line += " Their new weights come down, and their state goes both ways."
            elif _streams_learners(c) and train["step_on_cpu"]:
                line += " Their gradients come down, and the CPU steps them."
            elif _streams_learners(c):
                line += " Their gradients come down, and they visit the card again to be stepped."
            lines.setdefault((name, c["stream_blocks"]), line)
    return list(lines.values())


def _streams_learners(component: ComponentResult) -> bool:
    is_fine_tune = component["trainable"] not in ("none", "lora", "embedding")
    return bool(component["stream_blocks"]) and component["stream_trainable"] and is_fine_tune


def _moving(result: Result) -> list[str]:
    """Whatever else leaves the device within a phase."""
    lines = []
    phases = result["phases"].items()
    for thing, device in dict.fromkeys(pair for _, p in phases for pair in p["attached"].items()):
        names = [name for name, phase in phases if phase["attached"].get(thing) == device]
        where = "every phase" if len(names) == len(phases) else ", ".join(names)
        side = "the device" if device == "accelerator" else device
        lines.append(f"In {where}, the {thing}'s state is on {side}.")
    if early := [name for name, phase in phases if phase["step_in_backward"]]:
        lines.append(
            f"In {', '.join(early)}, each block is stepped in backward, so gradients cannot be "
            "accumulated or clipped by their norm."
        )
    visited = [n for n, p in phases if "visits" in map(place, p["components"].values())]
    if visited:
        lines.append(
            f"In {', '.join(visited)}, some components take turns: each visits the device from "
            "when it is called until another is."
        )
    return lines


def sides(result: Result) -> tuple[str, str]:
    """What the two budgets are of."""
    return ("each card", "each machine") if result["parallel"] else ("the device", "the host")


def budgets(result: Result) -> str:
    device, host = sides(result)
    sizes = ((device, result["budget"]), (host, result["host_budget"]))
    return " and ".join(f"{format_size(size)} on {side}" for side, size in sizes if size)


def verdict(result: Result) -> list[str]:
    if not budgets(result):
        return []
    if result["fits"] is None:
        return [f"Whether it fits {budgets(result)} is not known."]
    lines = [f"{'Fits' if result['fits'] else 'Does not fit'} {budgets(result)}."]
    for name, phase in result["phases"].items():
        lines += [excess(name, over) for over in phase["over"]]
    return lines


def excess(phase: str, over: Excess) -> str:
    return (
        f"{phase} is {format_size(over['by'])} over on the {over['budget']}. Largest there: "
        f"{over['largest']}, {format_size(over['largest_bytes'])}."
    )


def count(number: int | None) -> str:
    if number is None:
        return "?"
    for suffix, unit in (("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if number >= unit:
            digits = f"{number / unit:.3g}" if number < 999 * unit else number // unit
            return f"{digits}{suffix}"
    return str(number)


def scale(result: Result) -> int:
    """The bytes that a full-width bar stands for."""
    needs = [sum(p["memory"][key] or 0 for key in STACK) for p in result["phases"].values()]
    return max(1, result["budget"] or 0, *needs)
