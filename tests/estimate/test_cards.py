"""Naming a card, its link and its disk."""

import json

import pytest

from placement import Plan, PlanError, fit
from placement.cli import main
from placement.units import GIB


def planned(capsys, *options):
    main(["plan", "sd15-lora", "--json", *options])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("typed", "name", "gib"),
    [
        ("4090", "RTX 4090", 24),
        ("rtx4090", "RTX 4090", 24),
        (" NVIDIA GeForce RTX™ 4090 ", "RTX 4090", 24),
        ("RTX-4090 24GB", "RTX 4090", 24),
        ("4070tis", "RTX 4070 Ti Super", 16),
        ("4070 Ti", "RTX 4070 Ti", 12),
        ("4060ti 8 GB", "RTX 4060 Ti", 8),
        ("4060ti-8g", "RTX 4060 Ti", 8),
        ("4060ti-8", "RTX 4060 Ti", 8),
        ("rtx30608gb", "RTX 3060", 8),
        ("a6000", "RTX A6000", 48),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada", 48),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000 Max-Q", 96),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB", 40),
        ("NVIDIA A100 80GB PCIe", "A100 80GB", 80),
        ("NVIDIA H100 80GB HBM3", "H100 SXM", 80),
        ("h100 pcie", "H100 PCIe", 80),
        ("L40S 48GB", "L40S", 45),
    ],
)
def test_a_card_is_found_by_its_usual_names_and_gives_the_budget(capsys, typed, name, gib):
    result = planned(capsys, "--card", typed)
    assert (result["card"]["name"], result["budget"]) == (name, gib * GIB)


def test_each_listed_card_is_found_by_its_name(capsys):
    assert main(["cards", "--json"]) == 0
    for card in json.loads(capsys.readouterr().out):
        assert planned(capsys, "--card", card["name"])["card"] == card
    assert main(["cards"]) == 0 and "RTX 3060 Ti" in capsys.readouterr().out


def test_a_budget_comes_before_the_cards_and_a_name_of_two_sizes_is_told(capsys):
    assert "'RTX 4060 Ti 8GB'" in " ".join(planned(capsys, "--card=4060ti")["notes"])
    given = planned(capsys, "--card=4060ti", "--budget=6GB")
    assert given["budget"] == 6 * GIB and "4060" not in " ".join(given["notes"])


def test_with_no_card_there_is_no_time(capsys):
    assert main(["fit", "flux-lora", "--budget=12GB", "--json"]) == 0
    fitted = json.loads(capsys.readouterr().out)
    for result in (fitted, planned(capsys)):
        cost = result["phases"]["train"]["cost"]
        assert (result["card"], cost["seconds"], cost["bound_by"]) == (None, None, None)
    assert "those of the RTX 4090" in " ".join(fitted["notes"])


@pytest.mark.parametrize(
    ("typed", "speed"),
    [
        *[(typed, 12.5e9) for typed in ("12.5GB/s", "12.5 gb / s", "12500MB", "3.0x16")],
        *[(typed, 6.25e9) for typed in ("PCIe 4.0 x4", "gen3x8")],
        ("2 GiB/s", 2 * GIB),
    ],
)
def test_a_speed_is_read_as_people_write_it(capsys, typed, speed):
    assert planned(capsys, "--card=4090", "--link-speed", typed)["card"]["link_speed"] == speed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--card=RTX 4090 Laptop GPU"], "unknown card"),
        (["--card=4900"], "placement cards"),
        (["--card="], "unknown card"),
        (["--card=\x1b[2J"], "unknown card '\\x1b[2J'"),
        (["--card=a100"], "'A100 40GB' or 'A100 80GB'"),
        (["--card=4090", "--disk-speed=3"], "--disk-speed: '3' is not a speed"),
        (["--card=4090", "--disk-speed=0GB/s"], "is not a speed"),
        (["--card=4090", "--disk-speed=6Gb/s"], "may mean bits"),
        (["--disk-speed=3GB/s"], "need --card"),
    ],
)
def test_what_is_no_card_or_no_speed_is_refused(capsys, options, message):
    assert main(["plan", "sd15-lora", *options]) == 2
    assert message in capsys.readouterr().err


def test_fit_takes_a_card_for_its_budget():
    plan = Plan.load("flux-lora")
    assert fit(plan, host_budget="64GB", card=4070) == fit(plan, "12GB", "64GB", "RTX 4070")
    with pytest.raises(PlanError, match=r"^link_speed: "):
        fit(plan, card="4090", link_speed=float("nan"))
