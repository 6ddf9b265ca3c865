import csv
from pathlib import Path

import torch

from placement import empty_preset, get_train_sd_device_state_preset


def test_every_combination_of_flags_gives_the_tables_row():
    with Path(__file__).with_name("flag-table.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 1024
    device = torch.device("cuda:3")
    cells = {"0": False, "1": True, "cpu": "cpu", "device": device}
    for row in rows:
        flags = {key: cells[value] for key, value in row.items() if "." not in key}
        preset = get_train_sd_device_state_preset(device, **flags)
        flat = {f"{role}.{key}": v for role, state in preset.items() for key, v in state.items()}
        assert flat == {key: cells[value] for key, value in row.items() if "." in key}


def test_each_call_gives_a_fresh_dict():
    get_train_sd_device_state_preset("cpu")["unet"]["training"] = True
    assert get_train_sd_device_state_preset("cpu") == empty_preset
    assert empty_preset["vae"] == {"training": False, "device": "cpu"}
