"""The `placement` command."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import logging
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, TextIO

from rich.console import RenderableType

from placement.audit import audit
from placement.errors import PlacementError, PlanError, quote, unknown
from placement.estimate import cards, catalog
from placement.estimate.dry_run import Budgets
from placement.estimate.result import Result, public
from placement.formats import files, output
from placement.formats.shells import dialects
from placement.jobs import copies
from placement.jobs.advice import advise, fitted_preset
from placement.jobs.forms.job_file import JobFile
from placement.jobs.question import Question
from placement.plan import schema, sources
from placement.plan.config import PlanConfig
from placement.plan.plan import Plan
from placement.report import advice, page, preset, speed, terminal, words
from placement.search import plans
from placement.search.fit import Fit
from placement.units import parse_size

OK, NOT_FITTING, BAD_INPUT = 0, 1, 2

_FLAGS = {f"--{name.replace('_', '-')}": name for name in schema.FLAGS.fields}
_OPTIONS = ("--model", "--set", "--budget", "--host-budget", "--card", "--json", "--html")
_SPEEDS = ("--link-speed", "--disk-speed")
_NETWORK = "--network-speed"
_OF_FIT = ("--output", "--preset")


def main(argv: Sequence[str] | None = None) -> int:
    if sys.stdout is None or sys.stdout.closed:
        _tell("standard output: cannot be written: it is closed.")
        return BAD_INPUT
    if isinstance(sys.stdout, io.TextIOWrapper):
        # What `fit` prints is a preset file, and those are UTF-8 whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # The libraries that a trace imports warn of kernels and versions, and a trace runs no kernel.
    logging.disable(logging.WARNING)
    try:
        arguments, extra = _parser().parse_known_args(argv)
        if extra and extra[0].startswith("-") and "file" in arguments:
            valid = [
                *_FLAGS,
                *_OPTIONS,
                *_SPEEDS,
                _NETWORK,
                *(_OF_FIT if "output" in arguments else ()),
            ]
            raise PlanError(unknown("flag", extra[0].partition("=")[0], valid))
        if extra:
            raise PlanError(f"unexpected argument {quote(extra[0])}. See `placement --help`.")
        status: int = arguments.run(arguments)
        return status
    except PlacementError as error:
        _tell(str(error))
        return BAD_INPUT
    except BrokenPipeError:  # The reader has seen enough, as `head` has.
        return 141
    except KeyboardInterrupt:
        return 130
    finally:
        logging.disable(logging.NOTSET)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise PlanError(f"{message}. See `{self.prog} --help`.")

    def print_help(self, file: object = None) -> None:
        _print(self.format_help())  # argparse would ignore a failure.


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="placement", description="Plan where each component of a training run lives."
    )
    commands = parser.add_subparsers(required=True, metavar="{plan,fit,presets,models,cards,audit}")
    for name, run, summary in (
        ("plan", _plan, "show each phase's states, memory and time, with no weight loaded"),
        ("fit", _fit, "say what to change in a job or a preset, so that it fits the budgets"),
        ("presets", _presets, "list the shipped presets"),
        ("models", _models, "list the shipped architectures, with their sizes"),
        ("cards", _cards, "list the cards that --card knows, with their speeds"),
        ("audit", _audit, "find the leaks in a memory log"),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run)
        if name in ("plan", "fit"):
            _add_plan_arguments(command)
        if name == "fit":
            _add_fit_arguments(command)
        if name == "audit":
            command.add_argument("log", metavar="LOG")
        if name != "presets":
            command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _add_plan_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", nargs="?", metavar="PRESET_OR_FILE", help="a preset, or a trainer's job file")
    add("--model", metavar="M", help="a shipped architecture, a checkpoint, a folder or a hub id")
    for option, name in _FLAGS.items():
        add(option, action=argparse.BooleanOptionalAction, help=schema.FLAGS.fields[name][1])
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="workload.batch_size=2")
    add("--budget", metavar="SIZE", help="the card's memory, such as 24GiB")
    add("--host-budget", metavar="SIZE", help="the machine's RAM, such as 32GiB")
    add("--card", metavar="NAME", help="such as 4090. It gives the time, and the budget")
    add("--link-speed", metavar="SPEED", help="if not the card's own, such as 3.0x16 or 12GB/s")
    add("--disk-speed", metavar="SPEED", help="if not 3GB/s, such as 500MB/s")
    add(_NETWORK, metavar="SPEED", help="between machines, if not 100Gbit, such as 25Gbit")
    add("--html", metavar="FILE", help="also write the plan as a page")


def _add_fit_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--output", metavar="FILE", help="write a copy of the job or preset with the changes")
    add("--preset", action="store_true", help="for a job, also print a preset for a Placer")


def _print(text: str) -> None:
    with _writing("standard output"):
        _send(text.removesuffix("\n"), sys.stdout)


def _show(parts: Iterable[RenderableType]) -> None:
    with _writing("standard output"):  # rich flushes it, even when it only captures.
        _print(terminal.render(parts))


def _tell(message: str) -> None:
    """If standard error cannot be written, the status is all that is left to tell."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            _send(words.printable(message), sys.stderr)


def _send(text: str, stream: TextIO) -> None:
    try:
        # Unbuffered, Python ignores a short write. The newline is a write of its own, and fails.
        print(text, file=stream, flush=True)
    except OSError:
        # Python would flush the rest as it exits, complain, and change the status.
        with open(os.devnull, "w") as null, contextlib.suppress(io.UnsupportedOperation):
            os.dup2(null.fileno(), stream.fileno())
        raise


@contextlib.contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PlanError(f"{name}: cannot be written: {error.strerror or error}.") from None


def _overrides(arguments: argparse.Namespace) -> list[sources.Layer]:
    """Later wins: the file, each `--set`, then the flags. Only the sum must make sense."""
    layers: list[sources.Layer] = []
    for setting in arguments.set:
        key, equals, text = setting.partition("=")
        if not (equals and key.strip() and text.strip()):
            raise PlanError(
                f"--set {quote(setting)}: write KEY=VALUE, as in workload.batch_size=2."
            )
        # YAML would take a glob for an alias.
        value: Any = text if text.startswith("*") else files.read_text(text, "--set")[0]
        for part in key.strip().split(".")[::-1]:
            value = {part: value}
        layers.append((value, {(): "--set"}))
    for option, name in _FLAGS.items():
        if (given := getattr(arguments, name)) is not None:
            layers.append(({"flags": {name: given}}, {(): option}))
    if arguments.model is not None:
        layers.append(({"model": arguments.model}, {(): "--model"}))
    return layers


def _question(arguments: argparse.Namespace) -> Question:
    question = Question.read(arguments.file, _overrides(arguments), _tell)
    if arguments.html is not None:
        with _writing(arguments.html):
            _check_page(Path(os.path.expanduser(arguments.html)), question.plan)
    return question


def _output_path(arguments: argparse.Namespace, question: Question) -> Path | None:
    """It is checked before the search, which may take a while."""
    if arguments.output is None:
        return None
    path = Path(os.path.expanduser(arguments.output))
    with _writing(arguments.output):
        output.refuse_input(path, question.plan.inputs())
        if question.job:
            copies.check_name(question.job, path)
        elif path.suffix.lower() in (".toml", *dialects.SUFFIXES):
            raise PlanError(f"{path}: a preset is YAML or JSON, so end its name in .yaml or .json.")
    page_path = arguments.html and os.path.realpath(os.path.expanduser(arguments.html))
    if page_path == os.path.realpath(path):
        raise PlanError(f"{path}: --output and --html name the same file. Give each its own.")
    return path


def _check_page(path: Path, plan: PlanConfig) -> None:
    """Whoever takes `--html` for a switch puts their job after it, where it is no input."""
    output.refuse_input(path, plan.inputs())
    if not output.is_stream(path) and not _may_hold_page(path):
        raise PlanError(
            f"{path}: not an HTML page, so --html does not write to it. Name the page after "
            "--html, as in `placement plan job.toml --html plan.html`."
        )


def _may_hold_page(path: Path) -> bool:
    suffix = Path(os.path.realpath(path)).suffix.lower()
    if suffix in files.SUFFIXES:
        return False
    if not path.is_file() or (suffix in (".html", ".htm") and path.stat().st_nlink == 1):
        return True
    with path.open("rb") as file:
        return file.read(len(page.DOCTYPE)).lower() in (b"", page.DOCTYPE.encode())


def _budgets(arguments: argparse.Namespace, assumed: cards.Card | None = None) -> Budgets:
    """A card that is only `assumed` gives its speeds, and no budget."""
    card, device, host = assumed, None, None
    if arguments.card is not None:
        card = cards.find_card(arguments.card, "--card")
        device = card.memory
    if arguments.budget is not None:
        device = parse_size(arguments.budget, "--budget")
    if arguments.host_budget is not None:
        host = parse_size(arguments.host_budget, "--host-budget")
    if card:
        card = cards.with_speeds(card, arguments.link_speed, arguments.disk_speed, _SPEEDS)
        card = cards.with_network(card, arguments.network_speed, _NETWORK)
    return Budgets(device, host, card)


def _note_the_card(result: Result, arguments: argparse.Namespace) -> None:
    if arguments.card is None:
        advice.as_for_no_card(result)
    elif arguments.budget is None:
        result["notes"] += cards.find_card(arguments.card, "--card").doubts()


def _finish(result: Result, arguments: argparse.Namespace, answer: Sequence[str] = ()) -> None:
    typed = f"{arguments.budget} {arguments.host_budget}".lower()
    if any(f"{prefix}b" in typed for prefix in "kmgt"):
        result["notes"].append("GB is read as GiB, as cards and RAM are sold.")
    if arguments.html is not None:
        with _writing(arguments.html):
            output.write_file(Path(os.path.expanduser(arguments.html)), page.page(result, answer))


def _plan(arguments: argparse.Namespace) -> int:
    budgets = _budgets(arguments)
    if budgets.card is None and (arguments.link_speed, arguments.disk_speed) != (None, None):
        raise PlanError(f"{' and '.join(_SPEEDS)} need --card, such as --card 4090.")
    if budgets.card is None and arguments.network_speed is not None:
        raise PlanError(f"{_NETWORK} needs --card, such as --card 4090.")
    result = _question(arguments).dry_run(budgets)
    _note_the_card(result, arguments)
    _finish(result, arguments)
    if arguments.json:
        _print(json.dumps(public(result), indent=2))
    else:
        _show(terminal.plan(result, shutil.get_terminal_size().columns, names_card=True))
    return NOT_FITTING if result["fits"] is False else OK


def _fit(arguments: argparse.Namespace) -> int:
    budgets = _budgets(arguments, cards.find_card(cards.ASSUMED, "--card"))
    if not budgets.are_given:
        raise PlanError("fit needs --card, --budget or --host-budget, such as --budget 12GiB.")
    question = _question(arguments)
    target = _output_path(arguments, question)
    if question.job:
        return _fit_job(question, question.job, budgets, arguments, target)
    search = plans.search_for(question.plan, question.model, budgets)
    found = search.best()
    if not found.fits:
        return _nothing_fits(found, plans.largest_sizes(question.plan, question.model, budgets))
    if other := search.quantized(found):
        found.result["notes"].insert(0, advice.quantized_preset(found, other))
    _note_the_card(found.result, arguments)
    _finish(found.result, arguments)
    if target:
        with _writing(arguments.output):
            output.write_file(target, preset.as_file(found, target))
    _print(json.dumps(preset.as_json(found), indent=2) if arguments.json else preset.as_yaml(found))
    return OK


def _fit_job(
    question: Question,
    job: JobFile,
    budgets: Budgets,
    arguments: argparse.Namespace,
    target: Path | None,
) -> int:
    """What to change in another trainer's job. The status is the job's own."""
    found = advise(question, job, budgets)
    result = found.advised.result
    _note_the_card(result, arguments)
    answer = list(advice.for_job(found.job, result, job.form.what_to_set))
    _finish(result, arguments, answer)
    fitted = fitted_preset(question, found, budgets) if arguments.preset else None
    if fitted:
        _note_the_card(fitted.result, arguments)
    remarks, status = [], OK if found.job["fits"] else NOT_FITTING
    if target and not found.job["fits"]:
        remarks.append(f"{target} was not written, since no copy of the job is known to fit.")
    elif target:
        try:
            with _writing(arguments.output):
                remarks += copies.write(job, found.edits, target, found.caching_flags)
        except PlanError as error:  # The advice still holds.
            _tell(str(error))
            status = BAD_INPUT
    if arguments.preset and not fitted:
        remarks.append("There is no preset, since none is known to fit.")
    text = [*answer, *remarks, "", *advice.details(answer, result)]
    if arguments.json:
        asked = {"preset": None, "changes": None} if arguments.preset else {}
        if fitted:
            asked = {key: preset.as_json(fitted)[key] for key in asked}
        result["notes"] += remarks
        _print(json.dumps({**public(result), **asked, "job": found.job}, indent=2))
    elif fitted:
        _print(preset.for_job(text, job.trainer.name, fitted))
    else:
        _print("\n".join(preset.wrapped(text)))
    return status


def _nothing_fits(nearest: Fit, smaller: Sequence[dict[str, Any]]) -> int:
    _tell(f"Nothing fits. {plans.smallest_budgets(nearest)}")
    for line in words.verdict(nearest.result)[1:]:
        _tell(f"At best, {line}")
    for line in speed.smaller_sizes(smaller):
        _tell(line)
    return NOT_FITTING


def _presets(arguments: argparse.Namespace) -> int:
    names = sources.shipped_presets()
    _show(terminal.presets({name: Plan.load(name).description for name in names}))
    return OK


def _models(arguments: argparse.Namespace) -> int:
    families = catalog.list_families()
    if arguments.json:
        _print(json.dumps(families, indent=2))
    else:
        _show(terminal.models(families))
    return OK


def _cards(arguments: argparse.Namespace) -> int:
    listed = [card.describe() for card in cards.shipped_cards()]
    if arguments.json:
        _print(json.dumps(listed, indent=2))
    else:
        _show(terminal.cards(listed))
    return OK


def _audit(arguments: argparse.Namespace) -> int:
    report = audit(Path(os.path.expanduser(arguments.log)))
    if arguments.json:
        _print(json.dumps(report, indent=2))
    else:
        _print("\n".join(terminal.audit(report)))
    return NOT_FITTING if report["findings"] else OK
