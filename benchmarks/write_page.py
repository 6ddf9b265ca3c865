"""Run benchmarks, and write their tables into docs/measurements.md.

    python benchmarks/write_page.py loading startup

Each benchmark owns the text between its two markers on the page: its command, what it ran on, and
its tables. The method above the markers is prose, so read it again when a table changes.
Times need a quiet machine. The sections for the null CUDA device need the environment that
scripts/test-cuda sets up.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import attrs

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "measurements.md"

CPU = "the CPU"
SIMDEV = "the simulated device"
NULLCUDA = "the null CUDA device"


@attrs.frozen
class Section:
    """One benchmark's part of the page."""

    script: str
    """Its path from the root, with any arguments."""
    device: str
    """What it measures on."""

    @property
    def command(self):
        launcher = "tests/nullcuda/run " if self.device == NULLCUDA else ""
        return f"{launcher}python {self.script}"


SECTIONS = {
    "fitted": Section("benchmarks/fitted.py", NULLCUDA),
    "allowance": Section("benchmarks/allowance.py", NULLCUDA),
    "families": Section("benchmarks/families.py", NULLCUDA),
    "ranks": Section("benchmarks/ranks.py", NULLCUDA),
    "accuracy": Section("benchmarks/accuracy.py --full", SIMDEV),
    "real_trainers": Section("benchmarks/real_trainers.py", CPU),
    "looser_peaks": Section("benchmarks/looser_peaks.py", CPU),
    "denoisers": Section("scripts/try_denoisers.py", CPU),
    "step_times": Section("benchmarks/step_times.py", CPU),
    "step_counts": Section("benchmarks/step_counts.py", NULLCUDA),
    "fastest": Section("benchmarks/fastest.py", CPU),
    "streaming": Section("benchmarks/streaming.py", SIMDEV),
    "hooks": Section("benchmarks/hooks.py", NULLCUDA),
    "disk": Section("benchmarks/disk.py", NULLCUDA),
    "little_ram": Section("benchmarks/little_ram.py", NULLCUDA),
    "full_fine_tunes": Section("benchmarks/full_fine_tunes.py", SIMDEV),
    "replay": Section("benchmarks/replay.py", NULLCUDA),
    "transitions": Section("benchmarks/transitions.py", f"{CPU} (times) and {SIMDEV} (bytes)"),
    "launches": Section("benchmarks/launches.py", NULLCUDA),
    "loading": Section("benchmarks/loading.py", CPU),
    "startup": Section("benchmarks/startup.py", CPU),
}


def run(command, environment):
    """Return what a command prints, with `python` taken from the folder `environment`."""
    path = f"{environment}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode:
        sys.exit(f"`{' '.join(command)}` failed, so its section is unchanged.")
    return done.stdout.strip()


def measure(section, environment):
    """Run a benchmark, and return the text of its section."""
    probe = "import torch; print(torch.__version__, torch.accelerator.is_available())"
    version, has_accelerator = run(["python", "-c", probe], environment).split()
    if has_accelerator == "True":
        # The benchmarks would use it, and the page would credit another device.
        sys.exit("The page holds no figures from a GPU. Run benchmarks/report.py on this machine.")
    tables = run(section.command.split(), environment)
    return f"`{section.command}`, on {section.device}, with torch {version}:\n\n{tables}"


def replace_section(page, name, text):
    """Return the page with `text` between the markers of the section `name`."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    found = re.search(f"{begin}.*?{end}", page, re.S)
    if found is None:
        sys.exit(f"{PAGE}: has no section '{name}'. Add the lines {begin} and {end}.")
    return f"{page[: found.start()]}{begin}\n{text}\n{end}{page[found.end() :]}"


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names", nargs="+", choices=SECTIONS, metavar="SECTION", help=", ".join(SECTIONS)
    )
    parser.add_argument(
        "--cuda-venv",
        type=Path,
        default=ROOT / ".venv-cuda",
        help="the environment with torch's CUDA build (default: .venv-cuda)",
    )
    args = parser.parse_args(argv)
    for name in args.names:
        section = SECTIONS[name]
        environment = Path(sys.executable).parent
        if section.device == NULLCUDA:
            environment = args.cuda_venv.absolute() / "bin"
            if not environment.is_dir():
                sys.exit(f"{args.cuda_venv}: no such environment. scripts/test-cuda sets it up.")
        print(f"Running {section.command}", file=sys.stderr)
        text = measure(section, environment)
        page = replace_section(PAGE.read_text(encoding="utf-8"), name, text)
        PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
