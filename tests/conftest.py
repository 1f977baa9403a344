import gc
import os
import tempfile
from contextlib import nullcontext

import pytest
import shortcuts
import torch
from emulated_card import ORDERS, emulated_card
from sampling import mark_the_rest_slow
from support import HAS_CARD, seed_torch

# Workers take whole files in this order, so that the short ones even out the end.
LONGEST = [
    *("ranks_agree", "factored_and_layerwise", "torch_compile", "install", "polyfills", "parity", "explain"),
    *(
        "contract",
        "distributed",
        "traced_steps",
        "emulated_steps",
        "triton_binaries",
        "options",
        "harness",
        "stacks",
    ),
    "cache",
]


def pytest_addoption(parser):
    parser.addoption(
        "--emulate",
        choices=ORDERS,
        help="run Triton's kernels on the emulated card, in this order of warps",
    )


def pytest_configure(config):
    # Every run starts cold, with the caches on. Workers inherit the folder.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="optim_compile_tests_")
        config.add_cleanup(folder.cleanup)
        os.environ["OPTIM_COMPILE_CACHE"] = folder.name
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder.name, "inductor")
        os.environ["TRITON_CACHE_DIR"] = os.path.join(folder.name, "triton")
        os.environ["HF_HUB_OFFLINE"] = "1"  # No test may download anything.
        # Inductor's pool of workers imports torch again, and has little to do for graphs this small.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        # Otherwise it builds and loads a probe for each kind of vector instruction that the CPU has.
        os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    else:
        torch.set_num_threads(1)  # workers would spin on each other's cores
    shortcuts.install()


@pytest.hookimpl(tryfirst=True)  # ahead of `-m`
def pytest_collection_modifyitems(config, items):
    mark_the_rest_slow(items)
    turns = {f"test_{name}": turn for turn, name in enumerate(LONGEST)}
    items.sort(key=lambda item: turns.get(item.path.stem, len(turns)))
    if not HAS_CARD:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_logfinish():
    # What a test leaves alive is mostly imported modules, which no later collection needs to walk.
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports a leak at exit for each of its objects that is still frozen.


@pytest.fixture(autouse=True)
def seeded():
    seed_torch(0)


@pytest.fixture(autouse=True)
def emulated_on_request(request):
    order = request.config.getoption("--emulate")
    with emulated_card(order) if order else nullcontext():
        yield


@pytest.fixture
def card():
    """For this test, `backend="triton"` runs CPU tensors on the emulated card."""
    with emulated_card() as card:
        yield card


@pytest.fixture
def graphs():
    """A fresh Dynamo, and the count of graphs that it has compiled since."""
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    yield lambda: counters["stats"]["unique_graphs"]
    torch.compiler.reset()


@pytest.fixture(params=["in C++", "in Python"])
def either_checks(request, monkeypatch):
    """The checks before a launch, as with a compiler and as without one."""
    from optim_compile.runtime import checks

    assert checks.checks().bind is not None
    if request.param == "in Python":
        monkeypatch.setattr(checks, "_load", checks.Checks)
        checks.checks.cache_clear()
        request.addfinalizer(checks.checks.cache_clear)
    return checks.checks()
