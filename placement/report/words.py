"""The wording that the terminal and the page share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from placement.policy.roles import addressed
from placement.policy.units import format_size

Result = Mapping[str, Any]

STACK = ("weights", "gradients", "optimizer", "activations", "allowance")


def printable(value: object) -> str:
    """Users' text with its control characters spelt out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def place(component: Result) -> str:
    device = component["device"]
    return "stays" if device is None else "GPU" if device == "accelerator" else str(device)


def selectors(component: Result) -> str:
    trainable = component["trainable"] or "stays"
    return trainable if isinstance(trainable, str) else "+".join(trainable)


def cell(component: Result) -> list[str]:
    """A component's place and mode, then whatever else is special about it in a phase."""
    mode = {True: " train", False: " eval", None: ""}[component["training"]]
    lines = [place(component) + ("" if component["device"] == "released" else mode)]
    if component["trainable"] not in (None, "none"):
        lines[0] += "" if component["training"] else "*"
        lines += [f"learns {selectors(component)}"] if component["training"] else []
    if component["stream_blocks"]:
        lines.append(f"streams {component['stream_blocks']}")
    if component["offload_activations"] and component["training"]:
        lines.append("offloads")
    return lines


def subtitle(result: Result) -> str:
    workload = result["workload"]
    trains = [c["trainable"] for c in result["phases"]["train"]["components"].values()]
    parts = [f"model {result['model']}"] if result["model"] else []
    parts.append(f"device {result['device']}")
    if workload["resolution"]:
        parts.append("{1}x{0} px".format(*workload["resolution"]))
    parts += [f"{workload['frames']} frames"] if workload["frames"] > 1 else []
    parts.append(f"batch {workload['batch_size']}")
    parts += [f"rank {workload['lora_rank']}"] if any("lora" in (t or "") for t in trains) else []
    parts.append(workload["optimizer"])
    parts += ["EMA"] if workload["ema"] else []
    parts.append("checkpointing" if workload["gradient_checkpointing"] else "no checkpointing")
    parts += [f"{workload['autocast']} autocast"] if workload["autocast"] else []
    names = result["phases"]["train"]["components"]
    parts += [
        f"{k} in {method}" for k, method in workload["quantize"].items() if addressed(k, names)
    ]
    parts += [f"{workload['processes']} processes"] if workload["processes"] > 1 else []
    return ", ".join(parts)


def reasons(component: Result) -> str:
    """Each state of `train` with the rule that decided it, grouped by rule."""
    values = {
        "device": place(component),
        "training": "train mode" if component["training"] else "eval mode",
        "trainable": f"learns {selectors(component)}".replace("learns none", "frozen"),
        "stream_blocks": f"streams {component['stream_blocks'] or 'when it runs'}",
        "offload_activations": f"offloads {component['offload_activations']}".lower(),
    }
    by_rule: dict[str, list[str]] = {}
    for key, value in values.items():
        if key in component["reasons"]:
            by_rule.setdefault(component["reasons"][key], []).append(value)
    listed = [f"{', '.join(states)} ({rule})" for rule, states in by_rule.items()]
    return "; ".join(listed) or "stays put (no state addresses it)"


def streaming(result: Result) -> list[str]:
    lines: dict[tuple[str, int], str] = {}
    for phase in result["phases"].values():
        for name, c in phase["components"].items():
            if c["stream_blocks"] and c["blocks"]:
                lines.setdefault(
                    (name, c["stream_blocks"]),
                    f"{name} streams {c['stream_blocks']} of {c['blocks']} blocks, which saves "
                    f"{format_size(max(0, c['stream_saved_bytes']))} and uploads at most "
                    f"{format_size(c['stream_bytes_per_step'])} per step.",
                )
    for name, phase in result["phases"].items():
        for thing, device in phase["attached"].items():
            lines[name, len(lines)] = f"In {name}, the {thing}'s state is on {device}."
    return list(lines.values())


def budgets(result: Result) -> str:
    sides = (("the device", result["budget"]), ("the host", result["host_budget"]))
    return " and ".join(f"{format_size(size)} on {side}" for side, size in sides if size)


def verdict(result: Result) -> list[str]:
    if not budgets(result):
        return []
    if result["fits"] is None:
        return [f"Whether it fits {budgets(result)} is not known."]
    lines = [f"{'Fits' if result['fits'] else 'Does not fit'} {budgets(result)}."]
    lines += [
        f"{name} is {format_size(over['by'])} over on the {over['budget']}. Largest there: "
        f"{over['largest']}, {format_size(over['largest_bytes'])}."
        for name, phase in result["phases"].items()
        for over in phase["over"]
    ]
    return lines


def count(number: int | None) -> str:
    if number is None:
        return "?"
    for suffix, unit in (("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if number >= unit:
            return (
                f"{number / unit:.3g}{suffix}"
                if number < 999 * unit
                else f"{number // unit}{suffix}"
            )
    return str(number)


def scale(result: Result) -> int:
    """The bytes that a full-width bar stands for."""
    needs = [sum(p["memory"][key] or 0 for key in STACK) for p in result["phases"].values()]
    return max(1, result["budget"] or 0, *needs)
