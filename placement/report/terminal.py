"""Plans, presets and audits as text. It is plain ASCII, with colour only on a terminal."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from placement.estimate.result import CardResult, FamilyResult, Memory, Result
from placement.plan.roles import usual_role
from placement.report import speed, words
from placement.report.words import printable
from placement.units import GIB, KIB, MIB, format_size

_GLYPHS = dict(zip(words.STACK, "#+=*.", strict=True))
_COLOURS = dict(zip(words.STACK, ("blue", "yellow", "magenta", "green", "dim"), strict=True))
_FIGURES: Final = ("weights", "gradients", "optimizer", "activations", "peak", "allowance", "host")
_PLACE_COLOURS = {"GPU": "green", "visits": "cyan"}
_MAX_COLUMN = 20


def render(parts: Iterable[RenderableType], console: Console | None = None) -> str:
    """The text for a console, which is standard output's unless given."""
    console = console or Console(highlight=False)
    with console.capture() as capture:
        for part in parts:
            console.print(part)
    return "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines())


def as_text(parts: Iterable[RenderableType]) -> str:
    plain = Console(file=io.StringIO(), width=80, force_jupyter=False, color_system=None)
    return render(parts, plain)


def _text(value: object, style: str = "") -> Text:
    return Text(printable(value), style)


def _table(headers: Sequence[str], right: Iterable[int] = (), gap: int = 2) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, gap, 0, 0), header_style="bold")
    right = set(right)
    for index, header in enumerate(headers):
        table.add_column(
            _text(header), justify="right" if index in right else "left", overflow="fold"
        )
    return table


def plan(result: Result, width: int = 80, names_card: bool = False) -> Iterator[RenderableType]:
    """`names_card` is whether the reader can name one, as on the command line."""
    if result["description"]:
        yield _text(result["description"], "bold")
    yield _text(words.subtitle(result))
    for section in (*_grid(result, width), _components(result), *_memory(result, width)):
        yield ""
        yield section
    causes = words.why_not_sized(result)
    notes = [note for note in result["notes"] if note not in causes]
    closing = [*words.streaming(result), *notes, *causes, *speed.time(result)]
    if result["card"] is None and result["phases"]["train"]["cost"]["flops"] and names_card:
        closing.append("For the time that a step takes, add --card, as in --card 4090.")
    if closing or words.verdict(result):
        yield ""
    yield from map(_text, closing)
    style = {True: "bold green", False: "red", None: ""}[result["fits"]]
    yield from (_text(line, style) for line in words.verdict(result))
    if result["fits"] is False:
        yield _text("`placement fit`, with the same arguments, looks for what to change.")


def _grid(result: Result, width: int) -> Iterator[Table]:
    """Phases down and components across, in as many tables as the width needs."""
    phases = result["phases"]
    cells = {
        name: [words.cell(phase["components"][name]) for phase in phases.values()]
        for name in phases["train"]["components"]
    }
    first = min(max(map(len, phases)), _MAX_COLUMN)
    groups: list[list[str]] = [[]]
    used = first
    for name, column in cells.items():
        need = 1 + min(max(len(name), *(len(line) for c in column for line in c)), _MAX_COLUMN)
        if groups[-1] and used + need > width:
            groups.append([])
            used = first
        groups[-1].append(name)
        used += need
    starred = any("*" in c[0] for column in cells.values() for c in column)
    for group in groups:
        roomy = len(groups) == 1 and used + len(group) <= width
        table = _table(["phase", *group], gap=2 if roomy else 1)
        for index, phase in enumerate(phases):
            row = [cells[name][index] for name in group]
            styled = [
                Text("\n".join(map(printable, c)), _PLACE_COLOURS.get(c[0].split()[0], ""))
                for c in row
            ]
            table.add_row(_text(phase), *styled)
        if starred and group is groups[-1]:
            table.caption, table.caption_justify = Text("* still trainable, as in train"), "left"
        yield table


def _components(result: Result) -> Table:
    table = _table(["component", "params", "weights", "learning", "in train (and why)"], (1, 2, 3))
    for name, component in result["phases"]["train"]["components"].items():
        table.add_row(
            _text(name),
            words.count(component["parameters"]),
            format_size(component["weight_bytes"]),
            words.count(component["trainable_parameters"]),
            _text(words.reasons(component)),
        )
    return table


def _memory(result: Result, width: int) -> Iterator[RenderableType]:
    memories = {name: phase["memory"] for name, phase in result["phases"].items()}
    largest = max(memory["peak"] or memory["weights"] or 0 for memory in memories.values())
    if all(value is None for memory in memories.values() for value in memory.values()):
        return
    units = (("GiB", GIB), ("MiB", MIB), ("KiB", KIB))
    name, unit = next((pair for pair in units if largest >= pair[1]), units[-1])
    table = _table([name, *_FIGURES], range(1, 8), gap=1)
    for phase, memory in memories.items():
        figures = [memory[key] for key in _FIGURES]
        sizes = ["?" if size is None else f"{size / unit:.2f}" for size in figures]
        table.add_row(_text(phase), *(size.rjust(6) for size in sizes))
    yield table
    yield _bars(result, memories, width)


def _bars(result: Result, memories: Mapping[str, Memory], width: int) -> Text:
    label = min(max(map(len, memories)), _MAX_COLUMN) + 1
    room, scale = max(10, min(width, 100) - label - 13), words.scale(result)
    mark = round((result["budget"] or 0) * room / scale)
    text = Text()
    for phase, memory in memories.items():
        glyphs: list[tuple[str, str]] = []
        total = 0
        for key in words.STACK:
            total += memory[key] or 0
            glyphs += [(_GLYPHS[key], _COLOURS[key])] * (round(total * room / scale) - len(glyphs))
        glyphs += [(" ", "")] * (room - len(glyphs))
        if result["budget"]:
            glyphs.insert(mark, ("|", "bold red"))
        text.append(printable(phase)[: label - 1].ljust(label))
        for glyph, style in glyphs:
            text.append(glyph, style)
        text.append(f"{format_size(None if memory['peak'] is None else total):>12}\n")
    for key in words.STACK:
        text.append(_GLYPHS[key], _COLOURS[key]).append(f" {key}  ")
    return text.append("| budget" if result["budget"] else "")


def presets(descriptions: Mapping[str, str | None]) -> Iterator[RenderableType]:
    table = _table(["preset", "description"])
    for name, description in descriptions.items():
        table.add_row(_text(name), _text(description or ""))
    yield table


def models(families: Mapping[str, FamilyResult]) -> Iterator[RenderableType]:
    table = _table(["model", "denoiser", "encoders", "rest", "in bf16", "preset"], range(1, 5))
    for name, family in families.items():
        counts = {"unet": 0, "text_encoder": 0, "rest": 0}
        for component, count in family["parameters"].items():
            role = usual_role(component) or "rest"
            counts[role if role in counts else "rest"] += count
        sizes = [f"{count / 1e9:.2f}" for count in counts.values()]
        total = f"{2 * sum(counts.values()) / GIB:.1f}"
        loras = [preset for preset in family["presets"] if preset.endswith("-lora")]
        table.add_row(*map(_text, (name, *sizes, total, next(iter(loras), ""))))
    yield table
    yield ""
    yield _text("Parameters are in billions, and all of them in bf16 are in GiB.")
    yield _text("--json gives each component's parameters, and the hub ids.")


def cards(listed: Sequence[CardResult]) -> Iterator[RenderableType]:
    table = _table(["card", "GiB", "TFLOPS", "memory, GB/s", "link, GB/s"], range(1, 5))
    for card in listed:
        speeds = (card["flops"] / 1e12, card["bandwidth"] / 1e9, card["link_speed"] / 1e9)
        table.add_row(card["name"], f"{card['memory'] / GIB:g}", *(f"{n:,.0f}" for n in speeds))
    yield table
    yield ""
    yield _text("TFLOPS are in bf16. --card takes any usual spelling, such as 4090 or rtx4090.")
    yield _text('For a card with other memory, add its size, as in --card "4060 Ti 8GB".')


def audit(report: Mapping[str, Any]) -> Iterator[str]:
    """Plain lines, since a log may have a great many records."""
    label = min(max(len(printable(row["label"])) for row in report["records"]), 26)
    label = max(label, len("record"))
    columns = ("allocated", "reserved", "components", "unaccounted")
    yield f"{'line':>5} {'record':<{label}}" + "".join(f"{name:>12}" for name in columns)
    for row in report["records"]:
        held = None if row["unaccounted"] is None else sum(row["components"].values())
        sizes = (row["allocated"], row["reserved"], held, row["unaccounted"])
        figures = "".join(f"{'-' if size is None else format_size(size):>12}" for size in sizes)
        yield f"{row['line']:>5} {printable(row['label'])[:label]:<{label}}{figures}"
    yield ""
    for finding in report["findings"]:
        size = f"{format_size(finding['bytes'])} ({finding['bytes']:,} bytes)"
        if finding["kind"] == "leak":
            yield f"Leak: {printable(finding['component'])} is parked, but holds {size}"
        else:
            yield f"Unaccounted: {size} belong to no component"
        for name, nbytes in finding["tensors"].items():
            yield f"  {printable(name)}: {nbytes:,} bytes"
        end = "to the end" if finding["ended"] is None else f"gone at {finding['ended']}"
        yield printable(f"  from {finding['began']} (line {finding['line']}), {end}")
    for began, total in report["leaked"].items():
        yield printable(f"In all, {total:,} bytes leaked at {began}.")
    if not report["findings"]:
        yield "No leak found."
    if skipped := report["skipped"]["count"]:
        yield f"Skipped {skipped} line{'s' * (skipped > 1)}:"
        yield from (f"  line {e['line']}: {e['cause']}" for e in report["skipped"]["lines"])
