import pytest

from . import EmulatedGpu, obstacle


@pytest.fixture(autouse=True)
def emulator_can_run():
    if reason := obstacle():
        pytest.skip(reason)


@pytest.fixture
def gpu(emulator_can_run, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")  # Triton 3.9 warns unless someone chooses.
    with EmulatedGpu() as gpu:
        yield gpu


@pytest.fixture(params=["forwards", "backwards"])
def either_order(request, gpu):
    gpu.backwards = request.param == "backwards"
