"""Run the tests and the benchmarks on this machine, offline, and write one Markdown report."""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import harness

ROOT = Path(__file__).parent.parent
BENCHMARKS = "timed_steps transitions streaming full_fine_tunes loading accuracy startup".split()
# These are the same on every machine, and only the device is in question here.
DEVICE_FREE = (
    "tests/plan",
    "tests/formats",
    "tests/jobs",
    "tests/report",
    "tests/models",
    "tests/test_cli.py",
)


def run(*arguments):
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def tests():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.xml")
        workers = str(min(4, os.cpu_count() or 1))
        ignored = [f"--ignore={path}" for path in DEVICE_FREE]
        done = run(
            "-m", "pytest", "-q", "-n", workers, "--dist=worksteal", f"--junitxml={file}", *ignored
        )
        cases = list(ElementTree.parse(file).iter("testcase")) if file.exists() else []
    skipped = [case for case in cases if case.find("skipped") is not None]
    failed = [c for c in cases if c.find("failure") is not None or c.find("error") is not None]
    passed = len(cases) - len(skipped) - len(failed)
    lines = [f"{passed} passed, {len(failed)} failed, {len(skipped)} skipped.", ""]
    lines += [f"- Failed: `{case.get('classname')}.{case.get('name')}`" for case in failed]
    reasons = {case.find("skipped").get("message").splitlines()[0] for case in skipped}
    lines += [f"- Skipped: {reason}" for reason in sorted(reasons)]
    return done.returncode == 0, "\n".join(lines)


def benchmark(name):
    done = run(ROOT / "benchmarks" / f"{name}.py", "--quick")
    failure = f"\n`{name}` failed:\n\n```\n{done.stderr[-2000:]}\n```" if done.returncode else ""
    return done.returncode == 0, done.stdout + failure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("accelerator-report.md"))
    parser.add_argument("--skip-tests", action="store_true")
    args = parser.parse_args()
    device, start = harness.describe(harness.accelerator()), time.monotonic()
    libraries = ("diffusion-placement", "torch", "diffusers", "transformers", "peft", "accelerate")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in libraries)
    parts = [
        f"# placement on: {device}",
        f"{platform.system()}, {os.cpu_count()} cores. {versions}.",
    ]
    well = True
    for name in BENCHMARKS if args.skip_tests else ("tests", *BENCHMARKS):
        print(f"Running {name} ({device})", file=sys.stderr)
        ok, text = tests() if name == "tests" else benchmark(name)
        parts += [f"## {name.replace('_', ' ').capitalize()}", text.strip()]
        well &= ok
    parts.append(f"This took {(time.monotonic() - start) / 60:.1f} minutes.")
    args.output.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(f"Wrote {args.output}")
    return 0 if well else 1


if __name__ == "__main__":
    sys.exit(main())
