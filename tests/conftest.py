import collections
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import simdev
import torch
from hypothesis import HealthCheck, settings

# Collections would take a fifth of the time of importing the libraries, so they start with the
# first test. A full one walks every module of a test's models, and comes only when asked for.
gc.disable()
gc.set_threshold(*gc.get_threshold()[:2], 1_000_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

REAL = torch.accelerator.is_available()
HAS_TOOLS = bool(shutil.which("c++") and shutil.which("ninja"))
# The simulated device is built on the allocator's interface of torch 2.10.
CAN_SIMULATE = not REAL and HAS_TOOLS and hasattr(torch.accelerator, "get_memory_info")
if CAN_SIMULATE:
    # The autograd engine counts devices at the first backward pass, so this comes before any test.
    simdev.register()
elif REAL:
    torch.use_deterministic_algorithms(True, warn_only=True)
elif os.environ.get("CI") and not HAS_TOOLS:
    raise RuntimeError("the device tests must run in CI, and need a C++ compiler and ninja")
# bitsandbytes compiles its generic kernels, which takes minutes.
torch.compiler.set_stance("force_eager")


def pytest_addoption(parser):
    parser.addoption("--cover", action="store_true", help="record the package's line coverage")
    parser.addoption(
        "--sweep-ends", action="store_true", help="run only the first and last case of a `sweep`"
    )


def pytest_configure(config):
    if config.getoption("--cover"):
        from line_coverage import LineCoverage

        sys.meta_path.insert(0, probes := LineCoverage("placement"))
        config.pluginmanager.register(probes)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sweep-ends"):
        return
    sweeps = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep"):
            sweeps[item.function].append(item)
    left_out = [item for cases in sweeps.values() for item in cases[1:-1]]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLACEMENT_CACHE", folder)
        yield


@pytest.fixture(autouse=True)
def quick_collections():
    """Each test starts with no garbage, and no later collection walks the libraries' objects."""
    gc.enable()
    gc.collect()
    gc.freeze()


@pytest.fixture
def device():
    """The real accelerator if there is one, else the simulated one."""
    if not torch.accelerator.is_available():
        pytest.skip("needs an accelerator, or a C++ compiler and ninja to simulate one")
    return torch.device(torch.accelerator.current_accelerator().type, 0)


@pytest.fixture
def sim(device):
    """For tests that count copies or inject faults."""
    if device.type != "sim":
        pytest.skip("needs the simulated device's counters and faults")
    return device
