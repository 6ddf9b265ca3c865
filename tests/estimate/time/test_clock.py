"""The clock, on schedules whose times can be worked out by hand."""

import pytest

from placement.estimate.cards import Card
from placement.estimate.time.clock import Clock, Constants, Copy, Pass, Task, Way
from placement.estimate.time.loads import Load

# Every count is then a number of seconds, and a byte that is not pinned takes two.
CARD = Card(name="", memory=0, flops=1, fp32_flops=1, bandwidth=1, link=1, disk=1)
ONES = Constants(1, 1, 3, pageable_speed=0.5, cpu_bandwidth=1)


def played(tasks, repeats=1):
    clock = Clock(CARD, ONES)
    clock.play(Pass("", tasks, repeats))
    return clock.seconds, clock.bound_by


def streamed(compute, upload, read=0, **options):
    """Four blocks, each of which goes up while the one before it runs."""
    tasks = [Task(Load(products=compute)) for _ in range(4)]
    for due in range(4):
        tasks[max(due - 1, 0)].copies.append(Copy(Way.UP, upload, due, read, **options))
    return tasks


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        (streamed(10, 3), (3 + 4 * 10, "compute")),
        (streamed(3, 10), (4 * 10 + 3, "link")),
        # The last block's read holds up the launches of the one before it.
        (streamed(3, 2, read=10), (4 * 10 + 2 * 3, "disk")),
        (streamed(10, 3, is_pinned=False), (4 * 6 + 4 * 10, "compute")),
        ([Task(Load(launches=5, products=1))] * 4, (20, "launches")),
        ([Task(Load(products=2, attention=3, touched=4))], (2 + 3 + 1 + 4, "compute")),
        ([Task(Load(products=2)), Task(Load(touched=7), on_cpu=True)], (9, "cpu")),
    ],
)
def test_a_pass_takes_what_cannot_be_hidden(tasks, expected):
    assert played(tasks) == expected
    assert played(tasks, repeats=3)[0] == 3 * expected[0]


def test_the_link_carries_both_directions_at_once_unless_one_makes_room_for_the_other():
    both = [Task(Load(), [Copy(Way.DOWN, 6), Copy(Way.UP, 5)])]
    assert played(both) == (6, "link")
    assert played([Task(Load(), [Copy(Way.DOWN_THEN_UP, 5)])]) == (10, "link")
