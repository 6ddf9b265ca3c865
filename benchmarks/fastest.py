"""The expected time of `fit`'s plan, beside the fastest of a brute-force sweep."""

import harness
import sweeps

from placement import Plan, fit

PRESETS = {"flux-lora": 64, "qwen-image-lora": 32, "sdxl-lora": 32, "sdxl-full": 64}
CARDS = ("RTX 4060", "RTX 3060", "RTX 4090")


def row(preset, ram, card):
    plan = fit(Plan.load(preset), host_budget=f"{ram}GB", card=card)
    ours, least = sweeps.seconds_of(plan, card, ram), sweeps.fastest(preset, card, ram)
    return [f"`{preset}`", card, ram, f"{ours:.2f}", f"{least:.2f}", f"{ours / least - 1:+.1%}"]


if __name__ == "__main__":
    rows = (row(preset, ram, card) for preset, ram in PRESETS.items() for card in CARDS)
    headers = ["Preset", "Card", "RAM, GB", "`fit`'s plan", "The sweep's fastest", "Difference"]
    harness.table("Expected seconds per step", headers, rows)
