"""Random optimizers without a rule do, when compiled, all that they do in eager."""

import random

import numpy
import pytest
import torch
from random_steps import Compiled, Program, as_written, difference, random_program

from optim_compile.recording.account import Route

QUICK = 24


def check(seeds, stepper):
    for program in map(random_program, seeds):
        try:
            found = difference(program, stepper)
        except Exception as error:
            raise AssertionError(f"seed {program.seed}, outside the step:\n{program.source}") from error
        assert found is None, f"{found}\n{program.source}"


def test_a_few_random_steps():
    compiled = Compiled()
    check(range(QUICK), compiled)
    assert compiled.launches[Route.REPLAYED] > 0 and compiled.launches[Route.DEFERRED] > 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(QUICK, 1500))
def test_many_random_steps(seed):
    check([seed], Compiled())


def test_eager_agrees_with_itself():
    check(range(4), as_written)


# The faults are planted in a fixed program, so that a new twist cannot hide one.
PLAIN = """import torch
class Random(torch.optim.Optimizer):
    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "flag": False})
        self.steps, self.switch, self.chosen, self.favourite = 0, False, set(), groups[0]["params"][1]
    def step(self):
        self.steps += 1
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                if not self.state[p]:
                    self.state[p].update(step=0, m=torch.zeros_like(p))
                self.state[p]["alias"] = self.state[p]["m"].add_(p.grad).detach()
                p.data.sub_(self.state[p]["m"], alpha=0.1)
"""


def some_state(optimizer):
    return next(state for state in optimizer.state.values() if "m" in state)


def replace(key, change):
    return lambda optimizer: some_state(optimizer).update({key: change(some_state(optimizer)[key])})


# Each is keyed by words of the report that it must cause.
FAULTS = {
    ": params[1]\n": lambda optimizer: optimizer.favourite.data.mul_(1 + 1e-7),
    ".grad": lambda optimizer: setattr(optimizer.favourite, "grad", None),
    "the keys of": lambda optimizer: some_state(optimizer).update(step=some_state(optimizer).pop("step")),
    "the type of optimizer": replace("step", numpy.int64),
    "the form of": replace("m", torch.Tensor.half),
    "the memory of": replace("alias", torch.clone),
    "the first name of held": replace("m", torch.detach),
    "version moved": lambda optimizer: optimizer.favourite.detach().mul_(1),
    "['switch']": lambda optimizer: setattr(optimizer, "switch", not optimizer.switch),
    "ours raised": lambda optimizer: 1 / 0,
    "printed": lambda optimizer: print(),
    "grad mode": lambda optimizer: torch.set_grad_enabled(False),
    "Python's generator": lambda optimizer: random.random(),
    "NumPy's generator": lambda optimizer: numpy.random.rand(),
    "torch's generator": lambda optimizer: torch.rand(()),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_planted_fault_is_found(words):
    def faulty(optimizer):
        def step(*arguments):
            result = optimizer.step(*arguments)
            if optimizer.steps == 3:
                FAULTS[words](optimizer)
            return result

        return step

    assert words in difference(Program(1, PLAIN, (torch.float64,), takes_closure=False), faulty)
