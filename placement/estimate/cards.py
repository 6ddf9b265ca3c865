"""The shipped table of cards, and the speeds of a machine that has one."""

from __future__ import annotations

import csv
import functools
import math
import re
from pathlib import Path

import attrs

from placement.errors import PlanError, nearest, quote
from placement.estimate.result import CardResult
from placement.units import GIB

ASSUMED = "RTX 4090"
"""What `fit` ranks plans for, when it knows of no card."""
NVME = 3e9
"""The bytes a second that a disk is taken to read."""
NETWORK = 12.5e9
"""The bytes a second that a machine is taken to send to the next one, which is 100 Gbit."""
_NVLINK_SHARE, _PCIE_SHARE = 0.75, 0.5
"""What a collective is taken to reach: of NVLink's rating, or else of the link to RAM."""
_PCIE_4_LANE = 25e9 / 16
"""The bytes a second that pinned copies get each way. On paper 16 lanes carry 31.5 billion."""

# What a driver or a shop adds to a name. Only an H100's speed depends on its form.
_FILLER = r"nvidia|geforce|tesla|rtx|generation|blackwell|workstation|server|edition|hbm\d\w?|gpu"
_FORMS = r"sxm\d?|pcie"


@attrs.frozen(kw_only=True)
class Card:
    """A card, with the link, the disk and the network that feed it. Speeds are per second."""

    name: str
    memory: int
    flops: float
    """Its rating in bf16, dense and summed in fp32, as training runs."""
    fp32_flops: float
    bandwidth: float
    """The bytes of its own memory."""
    link: float
    """The bytes from or to pinned RAM, in each direction at once."""
    disk: float = NVME
    nvlink: float | None = None
    """Its rating in each direction, if such cards are usually joined by it."""
    network: float = NETWORK
    other_memory: int | None = None
    """That of another card with the same name, if the name that was given could mean either."""

    @property
    def peer_speed(self) -> float:
        """The bytes that it sends to another card of its machine. PCIe goes by way of RAM."""
        return _NVLINK_SHARE * self.nvlink if self.nvlink else _PCIE_SHARE * self.link

    def ring_speed(self, ranks: int, per_machine: int) -> float:
        """That of the slowest hop in a ring of these ranks."""
        if ranks <= per_machine:
            return self.peer_speed
        return min(self.network, self.peer_speed if per_machine > 1 else self.link)

    def doubts(self) -> list[str]:
        """What to tell someone who takes its memory as their budget."""
        if self.other_memory is None:
            return []
        own, other = self.memory // GIB, self.other_memory // GIB
        return [
            f"The {self.name} is taken to have {own} GB. For the one with {other} GB, name it "
            f"'{self.name} {other}GB'."
        ]

    def describe(self) -> CardResult:
        return CardResult(
            name=self.name,
            memory=self.memory,
            flops=round(self.flops),
            bandwidth=round(self.bandwidth),
            link_speed=round(self.link),
            disk_speed=round(self.disk),
            peer_speed=round(self.peer_speed),
            network_speed=round(self.network),
        )


@functools.cache
def shipped_cards() -> list[Card]:
    cards = []
    for row in csv.DictReader(Path(__file__).with_suffix(".csv").read_text().splitlines()):
        card = Card(
            name=row["name"],
            memory=int(float(row["memory_gib"]) * GIB),
            flops=float(row["bf16_tflops"]) * 1e12,
            fp32_flops=float(row["fp32_tflops"]) * 1e12,
            bandwidth=float(row["bandwidth_gbs"]) * 1e9,
            link=_pcie(int(row["pcie_generation"]), int(row["pcie_lanes"])),
            nvlink=float(row["nvlink_gbs"]) * 1e9 if row["nvlink_gbs"] else None,
            other_memory=int(row["other_gib"]) * GIB if row["other_gib"] else None,
        )
        cards.append(card)
    return cards


def _pcie(generation: int, lanes: int) -> float:
    return _PCIE_4_LANE * 2.0 ** (generation - 4) * lanes


def _model_and_gigabytes(name: str) -> tuple[str, int | None]:
    """`NVIDIA GeForce RTX 4060 Ti 8GB` gives `4060ti` and 8."""
    text = re.sub(r"[^a-z0-9]+", " ", name[:200].lower())
    text = re.sub(r"(\d{4})(\d\d?g)", r"\1 \2", text)  # As in `306012gb`.
    text = re.sub(r"(\d{4}\D* \d\d?) ?$", r"\1gb", text)  # As in `4060ti 16`.
    size = re.search(r"(?<!\d)([1-9]\d{0,2}) ?g(?:i?b)?\b", text)
    if size:
        text = text.replace(size[0], " ")
    is_h100_pcie = "h100" in text and "pcie" in text
    model = re.sub(rf"{_FILLER}|{_FORMS}| ", "", text)
    model = re.sub(r"(?<=0)(ti)?s$", r"\1super", model) if model[:1].isdigit() else model
    return model + "pcie" * is_h100_pcie, int(size[1]) if size else None


def find_card(name: object, what: str) -> Card:
    """A card by any usual spelling. `what` names the option, for an error."""
    model, gigabytes = _model_and_gigabytes(str(name))
    found = [card for card in shipped_cards() if _model_and_gigabytes(card.name)[0] == model]
    if not found:
        names = {_model_and_gigabytes(card.name)[0]: card.name for card in shipped_cards()}
        like = nearest(model, names)
        guess = f" The most like it is {names[like]!r}." if like else ""
        raise PlanError(
            f"{what}: unknown card {quote(name)}.{guess} `placement cards` lists them. For one "
            "that is not there, name the nearest in speed, and give your own card's budget."
        )
    if len(found) > 1:
        sized = [card for card in found if card.memory == (gigabytes or 0) * GIB]
        if not sized:
            either = " or ".join(repr(card.name) for card in found)
            raise PlanError(f"{what}: {quote(name)} may be {either}. Say which.")
        return sized[0]
    (card,) = found
    if gigabytes is None:
        return card
    # A card with ECC has a sixteenth less than it is sold with, and the table has that figure.
    is_as_listed = 0 <= gigabytes * GIB - card.memory <= gigabytes * GIB / 16
    memory = card.memory if is_as_listed else gigabytes * GIB
    return attrs.evolve(card, memory=memory, other_memory=None)


def installed_card(device_name: str | None) -> Card | None:
    """The card that a driver calls so, if the table has it."""
    try:
        return find_card(device_name, "") if device_name else None
    except PlanError:
        return None


def with_speeds(card: Card, link: object, disk: object, options: tuple[str, str]) -> Card:
    """The card in a machine with this link and this disk, where they are given."""
    if link is not None:
        pcie = re.fullmatch(r"(?:pcie?|gen|\W)*([1-6])(?:\.0)?\W*x(1|2|4|8|16)", _typed(link))
        speed = _pcie(int(pcie[1]), int(pcie[2])) if pcie else _speed(link, options[0], "3.0x16")
        card = attrs.evolve(card, link=speed)
    if disk is not None:
        card = attrs.evolve(card, disk=_speed(disk, options[1], "500MB/s"))
    return card


def with_network(card: Card, speed: object, option: str) -> Card:
    """The card in machines that this network joins. Its speed may be in bits, as it is sold."""
    if speed is None:
        return card
    bits = re.fullmatch(r"(\d+\.?\d*) *([mg]) *(?:bit(?: */ *s)?|bps|be)", _typed(speed))
    if bits and "Bps" not in str(speed):
        speed = float(bits[1]) * (1e6 if bits[2] == "m" else 1e9) / 8
    return attrs.evolve(card, network=_speed(speed, option, "25Gbit"))


def _typed(value: object) -> str:
    return str(value)[:200].strip().lower()


def _speed(value: object, what: str, example: str) -> float:
    """Speeds are decimal, as drives are sold. A number is bytes a second."""
    speed = math.nan
    if isinstance(value, int | float):
        speed = value
    elif match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([mg])(i?)b?(?: */ *s(?:ec)?)?", _typed(value)):
        speed = float(match[1]) * (1024 if match[3] else 1000) ** (2 if match[2] == "m" else 3)
    if re.search(r"[MG]b", str(value)):
        raise PlanError(f"{what}: {quote(value)} may mean bits. Give bytes, as in 3GB/s.")
    if not 1e6 <= speed <= 1e13:
        raise PlanError(f"{what}: {quote(value)} is not a speed. Write it as 3GB/s or {example}.")
    return speed
