"""A full fine-tune's copies overlap, in the replay of `benchmarks/replay.py`."""

import json

from support import ROOT, python

# It has a process of its own, since torch's tracing of events cannot be turned off again.
SCRIPT = """
import json, sys
sys.path.insert(0, sys.argv[1])
import replay
import full_size, torch
from pipeline_calls import calls_for
from placement import Placer

plan = full_size.plan_for("flux-full")
spec = full_size.specs_for(plan)["transformer"]
depth = {"num_layers": 2, "num_single_layers": 18}
model = full_size.build(spec._replace(config=spec.config | depth))
model.enable_gradient_checkpointing()
placer = Placer({"transformer": model}, plan)
placer.apply("train")
placer.apply({"transformer": {"stream_blocks": 20, "stream_trainable": True}})
optimizer = full_size.OPTIMIZERS["adafactor"](placer.trainable_parameters())
placer.attach(optimizer)
calls = calls_for(plan.model, {"transformer": model}, plan.workload)
full_size.backward(calls, model)
optimizer.step()
optimizer.zero_grad()
with full_size.nullcuda.counting() as seen:
    recorded = replay.record_step(lambda: full_size.backward(calls, model), optimizer)
whole, step = recorded.values()
in_order = [entry._replace(stream=0) for entry in whole]
print(json.dumps({
    "counted": [seen.h2d_bytes, seen.d2h_bytes],
    "recorded": [sum(e.nbytes for e in whole if e.kind == kind) for kind in ("up", "down")],
    "shares": [replay.overlap(replay.play(e, s)) for e in (whole, step) for s in replay.SPEEDS],
    "on one stream": replay.overlap(replay.play(in_order, replay.SPEEDS[0])),
}))
"""


def test_most_of_the_downloads_of_a_step_overlap_its_uploads(null):
    result = python("-c", SCRIPT, ROOT / "benchmarks")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert found["recorded"] == found["counted"]
    assert min(found["shares"]) >= 0.8 and abs(found["on one stream"]) < 1e-6, found
