import os
import tempfile

import pytest
import torch


def pytest_configure(config):
    # Every run starts cold, with the caches on. Workers inherit the folder.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="optim_compile_tests_")
        config.add_cleanup(folder.cleanup)
        os.environ["OPTIM_COMPILE_CACHE"] = folder.name
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder.name, "inductor")
        os.environ["TRITON_CACHE_DIR"] = os.path.join(folder.name, "triton")
    else:
        torch.set_num_threads(1)  # workers would spin on each other's cores


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA card"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
