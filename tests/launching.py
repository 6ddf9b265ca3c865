"""Running a script's cases on several ranks, which are joined over gloo on the loopback."""

import json
import os
import sys
import time
import traceback
from pathlib import Path

TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]


def torchrun(ranks, *arguments, timeout=500):
    from support import python

    launcher = [*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}"]
    env = {"OMP_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1"}
    return python(*launcher, *arguments, timeout=timeout, env=env)


def outcomes(module, ranks, folder, names):
    """For each case, what went wrong on any rank, or an empty string."""
    done = torchrun(ranks, "-m", module, folder, *names)
    files = [folder / f"outcomes-{rank}.json" for rank in range(ranks)]
    found = [json.loads(file.read_text()) if file.exists() else {} for file in files]
    crash = done.stderr.partition("Fatal Python error: ")[2][:4000]
    not_run = f"it did not end:\n{crash or done.stderr[-4000:]}"
    return {name: "".join(each.get(name, not_run) for each in found) for name in names}


def run_cases(cases):
    """In each rank: run those of the cases that the command names. Each gets a folder."""
    import torch.distributed as dist

    folder, found = Path(sys.argv[1]), {}
    for index, name in enumerate(sys.argv[2:] or cases):
        (own := folder / f"case-{index}").mkdir(exist_ok=True)
        started = time.monotonic()
        try:
            cases[name](own)
            found[name] = ""
        except Exception:
            found[name] = traceback.format_exc()
            print(f"{name}: {found[name]}", file=sys.stderr)
        (folder / f"outcomes-{os.environ['RANK']}.json").write_text(json.dumps(found))
        print(f"{name}: {time.monotonic() - started:.1f} s", flush=True)
        dist.barrier()
    dist.destroy_process_group()
