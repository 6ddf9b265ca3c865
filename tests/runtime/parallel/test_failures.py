"""Two machines' worth of torchrun on the loopback. Neither launcher can stop the other's ranks."""

import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from launching import TORCHRUN

pytestmark = pytest.mark.slow


def on_two_machines(folder, ranks, *arguments):
    """Each machine's exit status and output, and when the last had ended."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script, launchers = Path(__file__).with_name("failing.py"), []
    for machine, count in enumerate(ranks):
        options = ["--nnodes=2", f"--node-rank={machine}", f"--nproc-per-node={count}"]
        options += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        with (folder / f"{machine}.log").open("w") as log:
            command = [sys.executable, *TORCHRUN, *options, script, *arguments]
            launchers.append(subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT))
    try:
        statuses = [launcher.wait(200) for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()
    return statuses, [(folder / f"{n}.log").read_text() for n in range(2)], time.time()


def test_machines_with_unlike_counts_of_ranks_end_with_the_same_weights(tmp_path):
    statuses, logs, _ = on_two_machines(tmp_path, (2, 1), "shard", "none")
    ends = re.findall(r"ends with ([-.\de]+?)(?=ends|\s)", "".join(logs))
    assert statuses == [0, 0] and ends == [ends[0]] * 3, logs


@pytest.mark.parametrize(
    ("way", "failure", "said"),
    [
        ("replicate", "is killed", "but rank 1 has stopped answering"),
        ("shard", "is killed in a collective", "since rank 1 has stopped answering"),
        ("replicate", "raises", "but rank 1 has failed with ValueError: a bad image"),
    ],
)
def test_a_rank_that_fails_is_named_and_ends_the_others_in_a_minute(tmp_path, way, failure, said):
    statuses, logs, end = on_two_machines(tmp_path, (1, 1), way, failure)
    assert all(statuses) and said in logs[0], logs[0]
    assert end - float(re.search(r"failing at (\S+)", logs[1])[1]) < 60


def test_a_rank_that_skips_a_phase_for_a_barrier_is_named(tmp_path):
    statuses, logs, _ = on_two_machines(tmp_path, (1, 1), "shard", "skips a phase")
    assert all(statuses), logs
    assert "enter the phase 'sample' after 2 steps, but rank 1 has skipped that" in logs[0]
