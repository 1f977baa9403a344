import pytest

from . import EmulatedGpu, obstacle


@pytest.fixture(autouse=True)
def emulator_can_run():
    if reason := obstacle():
        pytest.skip(reason)


@pytest.fixture
def gpu(emulator_can_run):
    with EmulatedGpu() as gpu:
        yield gpu


@pytest.fixture(params=["forwards", "backwards"])
def either_order(request, gpu):
    gpu.backwards = request.param == "backwards"
