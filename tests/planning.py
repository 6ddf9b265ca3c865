"""What the package works out from a `Plan`, for tests that need more than the command prints."""

from placement import Plan
from placement.estimate import catalog, dry_run
from placement.plan.plan import config_of


def model_of(plan):
    return catalog.find_model(config_of(plan))


def estimate(plan, budgets=None):
    return dry_run.estimate(config_of(plan), model_of(plan), budgets)


def states_of(plan, phase, names):
    return config_of(plan).states(phase, names)


def notes_of(plan):
    return " ".join(config_of(plan).document.notes)


def amended(plan, data):
    return Plan(config_of(plan).amended(data))
