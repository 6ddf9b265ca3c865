"""The architecture page names real files, and describes what an `apply` really runs."""

import re
import sys

import tiny_pipelines
from support import ROOT, add_lora, plan

from placement import Placer
from placement.plan.phases import standard_states, train_states

PAGE = (ROOT / "docs" / "architecture.md").read_text()
RUNTIME_ORDER = ["placer.py", "runtime/prepare", "runtime/transition", "runtime/memory"]


def test_the_architecture_page_follows_apply_down_the_real_files():
    text = PAGE
    for file in re.findall(
        r"`((?:plan|formats|runtime|estimate|jobs|search|models|checkpoints|report)/[\w/.]*)`", text
    ):
        assert (ROOT / "placement" / file).exists(), file
    order = [*RUNTIME_ORDER, "plan/plan.py", "plan/config.py", "plan/sources.py"]
    order += ["plan/phases.py", "formats/", "plan/schema.py", "plan/rules.py", "plan/residency.py"]
    tables = re.findall(r"\| File \| What it does \|\n.*\n((?:\|.*\n)+)", text)
    assert len(tables) == 3
    for table in tables:
        levels = []
        for file, name in re.findall(r"^\| `(.*?)` \| `(?:\w+\.)?(\w+)`", table, re.M):
            assert re.search(rf"(def|class) {name}\b", (ROOT / "placement" / file).read_text())
            levels.append(next(n for n, start in enumerate(order) if file.startswith(start)))
        assert len(levels) == table.count("\n") and levels == sorted(levels)


def test_a_real_apply_runs_what_the_architecture_page_says_and_never_calls_upwards(device):
    text = PAGE.partition("first asks what `train` means")[2].partition("\n## ")[0]
    described = set(re.findall(r"^\| `(.*?)` \| `(\w+)`", text, re.M))
    pipe = tiny_pipelines.stable_diffusion()
    add_lora(pipe.unet)
    phases = {"train": {"unet": {"stream_blocks": 3}}}
    placer = Placer(pipe, plan(device, phases=phases))
    # What has been worked out once is remembered, and would not be seen to run.
    placer._plan._resolved.clear()
    train_states.cache_clear(), standard_states.cache_clear()
    ran, upwards = set(), set()

    def file_of(frame):
        return frame.f_code.co_filename.removeprefix(f"{ROOT}/placement/")

    def level_of(frame):
        file = file_of(frame)
        return next((n for n, start in enumerate(RUNTIME_ORDER) if file.startswith(start)), None)

    def watch(frame, event, _):
        if event == "call":
            ran.update((file_of(frame), name) for name in frame.f_code.co_qualname.split("."))
            caller, callee = level_of(frame.f_back), level_of(frame)
            if None not in (caller, callee) and callee < caller:
                upwards.add(frame.f_code.co_qualname)

    sys.setprofile(watch)
    try:
        placer.apply("train")
    finally:
        sys.setprofile(None)
    assert described - ran == set() and upwards == set()
