import pytest
import torch
from support import hooks_on, plan, trio

from placement import Placer, Plan, StateError, fit


@pytest.mark.parametrize("way", ["replicate", "shard", "auto"])
def test_parallel_does_nothing_in_one_process(device, way):
    parts, _ = trio()
    weights = list(parts["unet"].parameters())
    Placer(parts, plan(device, parallel=way, workload={"processes": 4})).apply("train")
    assert list(map(id, parts["unet"].parameters())) == list(map(id, weights))
    assert hooks_on(parts["unet"]) == 0 and not torch.distributed.is_initialized()


def test_a_count_of_ranks_with_no_address_is_enough_to_fit_but_not_to_train(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "16")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    fitted = fit(Plan.load("sd15-lora", parallel="auto"), "24GB", "64GB")
    assert (fitted.workload.processes, fitted.workload.processes_per_machine) == (16, 4)
    assert fitted.parallel == "replicate"
    with pytest.raises(StateError, match="Start the script with torchrun"):
        Placer(trio()[0], fitted)
