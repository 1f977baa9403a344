"""What users stored with a released version loads, and trains on as it would have there."""

import copy
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from released.write import CASES, make, train
from support import params_of, run_python, step_checked

FILE = Path(__file__).with_name("released") / "version-1.pt"
SAVED = torch.load(FILE)
every_case = pytest.mark.parametrize("name", CASES)


def assert_resumes(optimizer, name):
    # Muon's products are in bfloat16, which processors round differently.
    tolerance = 0.02 if name == "procedure" else 1e-5
    step_checked(optimizer, "stock" if name == "eager" else "compiled", lambda: train(optimizer, [3]))
    weights = train(optimizer, [4, 5])
    torch.testing.assert_close(weights, SAVED[name]["later weights"], rtol=tolerance, atol=tolerance)
    assert getattr(optimizer, "skipped_steps", None) == (1 if "options" in name or name == "eager" else None)


@every_case
def test_a_pickle_resumes(name):
    optimizer = pickle.loads(SAVED[name]["pickle"])
    assert type(optimizer) is type(fresh := make(name))
    assert (optimizer._stepper.settings, optimizer._stepper.options) == (
        fresh._stepper.settings,
        fresh._stepper.options,
    )
    assert_resumes(optimizer, name)


@every_case
def test_a_checkpoint_resumes(name):
    optimizer = make(name)
    for param, weights in zip(params_of(optimizer), SAVED[name]["weights"]):
        param.data.copy_(weights)
    optimizer.load_state_dict(copy.deepcopy(SAVED[name]["state_dict"]))
    assert_resumes(optimizer, name)


def test_a_pickle_loads_before_the_package_is_imported():
    script = f"""
        import pickle, torch
        optimizer = pickle.loads(torch.load({str(FILE)!r})["compiled with options"]["pickle"])
        print(int(optimizer.skipped_steps))
    """
    assert run_python(script).stdout == "1\n"


@every_case
def test_a_new_pickle_names_only_what_is_public(name):
    operations = pickletools.genops(saved := pickle.dumps(pickle.loads(SAVED[name]["pickle"]), protocol=2))
    named = {text for op, text, _ in operations if op.name == "GLOBAL" and text.startswith("optim_compile")}
    cls = type(make(name))._uncompiled or type(make(name))
    assert named <= {"optim_compile restore_compiled", f"{cls.__module__} {cls.__name__}"}
    assert_resumes(pickle.loads(saved), name)
