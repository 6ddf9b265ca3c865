"""A plan as one self-contained HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from placement.estimate.result import ComponentResult, Result, device_need
from placement.report import advice, speed, timeline, words
from placement.units import format_size

DOCTYPE = "<!doctype html>"
# Every rule is under `.placement`, so that a notebook's own page is left alone.
_STYLE = """
.placement{font:14px/1.45 system-ui,sans-serif;color:#1c2330;background:#fff;max-width:960px;
margin:0 auto;padding:16px 20px;overflow-wrap:anywhere}
.placement h1{font-size:20px;margin:0 0 2px}
.placement h2{font-size:15px;margin:22px 0 6px}
.placement p{margin:4px 0}
.placement pre{margin:2px 0;font-weight:600;white-space:pre-wrap}
.placement .quiet{color:#566072}
.placement .scroll{overflow-x:auto}
.placement table{border-collapse:collapse;width:100%;margin:0;table-layout:auto;font-size:13px}
.placement tr{background:none!important}
.placement th,.placement td{padding:4px 8px;text-align:left;vertical-align:middle;color:inherit;
border:0;border-bottom:1px solid #e3e7ee;white-space:nowrap}
.placement .wrap{white-space:normal;min-width:200px}
.placement .number{text-align:right;font-variant-numeric:tabular-nums}
.placement td.device{background:#dbeafe}
.placement td.visiting{background:linear-gradient(100deg,#dbeafe 50%,#fff 50%)}
.placement td.learning{background:#1d4ed8;color:#fff}
.placement td.released{color:#6b7280;font-style:italic}
.placement .track{width:100%;min-width:220px}
.placement .bar{position:relative;display:flex;height:16px}
.placement .budget{position:absolute;top:-5px;bottom:-5px;border-left:2px solid #b91c1c}
.placement .key{display:inline-block;width:10px;height:10px;margin-right:4px}
.placement .legend{white-space:nowrap;margin-right:8px}
.placement .limit{width:2px;background:#b91c1c}
.placement .weights{background:#0072b2}
.placement .gradients{background:#e69f00}
.placement .optimizer{background:#cc79a7}
.placement .activations{background:#009e73}
.placement .allowance{background:#c9ced6}
.placement .verdict{padding:6px 12px;margin-top:10px;border-left:4px solid;background:#f3f4f6}
.placement .fits{border-color:#15803d;background:#ecfdf3}
.placement .over{border-color:#b91c1c;background:#fef2f2}
"""
_CELL_KINDS = {"accelerator": "device", "on_demand": "visiting", "released": "released"}


def _escape(value: object) -> str:
    return html.escape(words.printable(value))


def page(result: Result, answer: Sequence[str] = ()) -> str:
    """`answer` is what `fit` says of a job, and `result` is then that job with its lines set."""
    title = _escape(result["description"] or "Placement plan")
    return (
        f'{DOCTYPE}\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>{title}</title></head><body>{fragment(result, answer)}</body></html>\n"
    )


def fragment(result: Result, answer: Sequence[str] = ()) -> str:
    parts = [
        f"<h1>{_escape(result['description'] or 'Placement plan')}</h1>",
        f'<p class="quiet">{_escape(words.subtitle(result))}</p>',
    ]
    kind = {True: "fits", False: "over", None: ""}[result["fits"]]
    if answer:
        parts.append(_advice(answer, kind))
    elif verdict := [*words.verdict(result), *words.why_not_sized(result)]:
        parts.append(f'<div class="verdict {kind}">{_paragraphs(verdict)}</div>')
    parts += ["<h2>Memory</h2>", _memory(result), *_time(result, answer)]
    parts += ["<h2>Placement</h2>", _grid(result)]
    parts += [_paragraphs(advice.details(answer or words.why_not_sized(result), result))]
    parts += ["<h2>Components</h2>", _components(result)]
    if result["largest_tensors"]:
        parts += ["<h2>Largest tensors</h2>", _largest(result)]
    return f'<style>{_STYLE}{timeline.STYLE}</style><div class="placement">{"".join(parts)}</div>'


def _advice(answer: Sequence[str], kind: str) -> str:
    parts = []
    for line in filter(None, answer):
        tag = "pre" if line.startswith(advice.VERBATIM) else "p"
        parts.append(f"<{tag}>{_escape(line)}</{tag}>")
    box = f'<div class="verdict {kind}">{"".join(parts)}</div>'
    has_lines = any(line.startswith(advice.VERBATIM) for line in answer)
    return box + _paragraphs(["Below is the job after that advice."] if has_lines else [])


def _paragraphs(lines: Iterable[str]) -> str:
    return "".join(f"<p>{_escape(line)}</p>" for line in lines)


def _cell(value: object, kind: str = "", tag: str = "td") -> str:
    return f'<{tag} class="{kind}">{_escape(value)}</{tag}>'


def _table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[int] = ()
) -> str:
    head = "".join(_cell(h, "number" * (i in numbers), "th") for i, h in enumerate(headers))
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'


def _memory(result: Result) -> str:
    scale, rows = words.scale(result), []
    for name, phase in result["phases"].items():
        memory = phase["memory"]
        bar = "".join(
            f'<span class="{key}" style="width:{100 * size / scale:.2f}%" '
            f'title="{key}: {format_size(size)}"></span>'
            for key in words.STACK
            if (size := memory[key])
        )
        if result["budget"]:
            bar += (
                f'<span class="budget" style="left:{100 * result["budget"] / scale:.2f}%"></span>'
            )
        need = device_need(memory)
        sizes = [_cell(format_size(n), "number") for n in (memory["peak"], need, memory["host"])]
        rows.append([_cell(name), f'<td class="track"><div class="bar">{bar}</div></td>', *sizes])
    keys = " ".join(timeline.legend(key, key) for key in words.STACK)
    if result["budget"]:
        keys += " " + timeline.legend("limit", "budget")
    table = _table(["phase", "on the device", "peak", "with allowance", "host"], rows, (2, 3, 4))
    return f'{table}<p class="quiet">{keys}</p>'


def _time(result: Result, answer: Sequence[str]) -> list[str]:
    if not result["card"]:
        return []
    lines = [line for line in speed.time(result) if line not in answer]
    drawing = timeline.draw(result["timeline"]) if "timeline" in result else ""
    caveat = "This comes from a model of the step, fitted to times that others have published."
    return ["<h2>Time</h2>", _paragraphs(lines), drawing, f'<p class="quiet">{caveat}</p>']


def _grid(result: Result) -> str:
    def cell(component: ComponentResult) -> str:
        kind = _CELL_KINDS.get(component["device"] or "", "")
        if component["training"] and component["trainable"] not in (None, "none"):
            kind = "learning"
        return _cell(", ".join(words.cell(component)).replace("*", ""), kind)

    phases = result["phases"]
    rows = [
        [_cell(name), *map(cell, phase["components"].values())] for name, phase in phases.items()
    ]
    return _table(["phase", *phases["train"]["components"]], rows)


def _components(result: Result) -> str:
    rows = [
        [
            _cell(name),
            _cell(words.count(component["parameters"]), "number"),
            _cell(format_size(component["weight_bytes"]), "number"),
            _cell(words.count(component["trainable_parameters"]), "number"),
            _cell(words.reasons(component), "wrap"),
        ]
        for name, component in result["phases"]["train"]["components"].items()
    ]
    headers = ["component", "parameters", "weights", "learning", "in train (and why)"]
    return _table(headers, rows, (1, 2, 3))


def _largest(result: Result) -> str:
    rows = [
        [_cell(t["name"], "wrap"), _cell(t["shape"]), _cell(format_size(t["bytes"]), "number")]
        for t in result["largest_tensors"]
    ]
    return _table(["tensor", "shape", "size"], rows, (2,))
