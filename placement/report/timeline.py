"""A step's timeline for the page, with a lane each for the disk, the link and the card."""

from __future__ import annotations

import html
from collections.abc import Iterable

from placement.estimate.result import Timeline
from placement.report.speed import number
from placement.report.words import printable

STYLE = """
.placement .lanes{display:grid;grid-template-columns:auto 1fr auto;gap:4px 8px;align-items:center;
font-size:13px;margin:10px 0 4px}
.placement .lanes>span{white-space:nowrap}
.placement .lanes svg{display:block;width:100%;height:22px;background:#f3f4f6}
.placement .passes,.placement .axis{display:flex;min-width:0;font-size:12px;color:#566072}
.placement .passes span{box-sizing:border-box;overflow:hidden;white-space:nowrap;
text-overflow:ellipsis;text-indent:3px;box-shadow:inset 1px 0 #9aa3b2}
.placement .axis{justify-content:space-between}
.placement .disk{fill:#cc79a7;background:#cc79a7}
.placement .up{fill:#0072b2;background:#0072b2}
.placement .down{fill:#56b4e9;background:#56b4e9}
.placement .compute{fill:#009e73;background:#009e73}
.placement .cpu{fill:#e69f00;background:#e69f00}
.placement .cache{fill:#cc79a7}
.placement .network{fill:#d55e00}
"""
_LANES = {"disk": ("disk",), "link": ("up", "down"), "card": ("compute",), "CPU": ("cpu",)}
_LANES |= {"cache": ("cache",), "network": ("network",)}
_IF_USED = ("CPU", "cache", "network")
_KEYS = {"disk": "reading", "up": "to the card", "down": "from the card", "compute": "computing"}
_WIDTH = 2000
"""The drawing's units across. Spans that are nearer than a tenth of one are joined."""


def draw(timeline: Timeline) -> str:
    seconds = timeline.passes[-1][-1]
    cells = ["<span></span>", _passes(timeline, seconds), '<span class="quiet">busy</span>']
    for label, resources in _LANES.items():
        if label in _IF_USED and not timeline.lanes.get(resources[0]):
            continue
        paths, busy = [], 0.0
        for row, resource in enumerate(resources):
            spans = timeline.lanes.get(resource, [])
            paths.append(f'<path class="{resource}" d="{_outline(spans, row, seconds)}"/>')
            busy = max(busy, sum(stop - start for start, stop in spans) / seconds)
        cells += [
            f"<span>{label}</span>",
            f'<svg viewBox="0 0 {_WIDTH} {len(resources)}" preserveAspectRatio="none" role="img" '
            f'aria-label="the {label} is busy {busy:.0%} of the time">{"".join(paths)}</svg>',
            f'<span class="number">{busy:.0%}</span>',
        ]
    has_repeats = any(repeats > 1 for _, repeats, _, _ in timeline.passes)
    end = f"{number(seconds)} s" + (", with repeats drawn once" if has_repeats else "")
    ticks = f"<span>0</span><span>{end}</span>"
    cells += ["<span></span>", f'<div class="axis">{ticks}</div>']
    keys = " ".join(legend(kind, name) for kind, name in _KEYS.items())
    return f'<div class="lanes">{"".join(cells)}</div><p class="quiet">{keys}</p>'


def legend(kind: str, name: str) -> str:
    """A colour and its name, which no line breaks between."""
    return f'<span class="legend"><span class="key {kind}"></span>{name}</span>'


def _passes(timeline: Timeline, seconds: float) -> str:
    labels = []
    for name, repeats, start, end in timeline.passes:
        label = html.escape(printable(name)) + (f" &times;{repeats}" if repeats > 1 else "")
        width = 100 * (end - start) / seconds
        labels.append(f'<span style="width:{width:.2f}%" title="{label}">{label}</span>')
    return f'<div class="passes">{"".join(labels)}</div>'


def _outline(spans: Iterable[tuple[float, float]], row: int, seconds: float) -> str:
    joined: list[list[float]] = []
    for span in spans:
        left, right = (_WIDTH * moment / seconds for moment in span)
        if joined and left - joined[-1][1] < 0.1:
            joined[-1][1] = right
        else:
            joined.append([left, right])
    return "".join(f"M{left:.1f} {row}H{right:.1f}v1H{left:.1f}z" for left, right in joined)
