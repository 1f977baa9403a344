"""Clipping, skipping and averaging hold whatever a step without a rule does to its gradients and state."""

import copy
import math
from collections import defaultdict

import pytest
import torch
from support import count_kernels, make_params, params_of, set_grads
from torch import nn
from torch.nn.utils import clip_grad_norm_

import optim_compile as oc

pytestmark = pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")


class Momentum(torch.optim.Optimizer):
    """Each subclass changes one habit."""

    def __init__(self, params):
        super().__init__(params, {})
        self.count = 0

    def begin(self):
        pass

    def momentum(self, param):
        if len(self.state[param]) == 0:
            self.state[param]["momentum"] = torch.zeros_like(param)
        return self.state[param]["momentum"]

    def update(self, param):
        param.sub_(self.momentum(param).lerp_(param.grad, 0.5), alpha=0.1)

    @torch.no_grad()
    def step(self, closure=None):
        loss = None if closure is None else closure()
        self.count += 1
        self.begin()
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                self.update(param)
        return loss


class DropsGradients(Momentum):
    def update(self, param):
        super().update(param)
        param.grad = None


class StartsLate(Momentum):
    def update(self, param):
        if self.count > 1:
            super().update(param)


class ClearsEachState(Momentum):
    def begin(self):
        for state in self.state.values() if self.count == 3 else ():
            state.clear()


class ReplacesAllState(Momentum):
    def begin(self):
        if self.count == 3:
            self.state = defaultdict(dict)


class WalksItsState(Momentum):
    def begin(self):
        for state in self.state.values():
            for value in state.values():
                value.mul_(0.5)


class CountsEmptyStates(Momentum):
    def update(self, param):
        param.sub_(param.grad, alpha=0.1 * len(self.state) + len(self.state[param]))


class KeepsBareTensors(Momentum):
    def momentum(self, param):
        return self.state.setdefault(param, torch.zeros_like(param))


class SharesOneState(Momentum):
    def update(self, param):
        state = self.state[param] = next(iter(self.state.values()), {"rate": 0.1})
        param.sub_(param.grad, alpha=state["rate"] * len(state))


class RebindsData(Momentum):
    def update(self, param):
        param.data = param.data - 0.1 * param.grad


class MovesWithoutGradients(Momentum):
    def begin(self):
        self.param_groups[0]["params"][1].data.mul_(0.5)


class HasNoState(RebindsData):
    def __init__(self, params):
        super().__init__(params)
        del self.state


class RaisesHalfWay(Momentum):
    def update(self, param):
        super().update(param)
        if self.count == 2:
            raise ZeroDivisionError


def pair(cls, **options):
    ours, eager = (cls(make_params([(3,), (3,)])) for _ in range(2))
    return oc.compile(ours, **options), eager


def averages_of(optimizer):
    return list(oc.ema_state_dict(optimizer, nn.ParameterList(params_of(optimizer))).values())


def give_gradients(optimizer, seed):
    """The second parameter has none at the third step."""
    params = params_of(optimizer)
    set_grads(params, seed)
    if seed == 2:
        params[1].grad = None


def train_both(ours, eager, averages, seeds, with_closure=False):
    for seed in seeds:
        give_gradients(eager, seed)
        before = [(param.grad is not None, param.detach().clone()) for param in params_of(eager)]
        norm = clip_grad_norm_(params_of(eager), 0.5)
        eager.step()
        for param, average, (had_gradient, weight) in zip(params_of(eager), averages, before):
            if had_gradient or not param.equal(weight):
                average.lerp_(param.detach(), 0.25)
        if with_closure:
            ours.step(lambda seed=seed: give_gradients(ours, seed))
        else:
            give_gradients(ours, seed)
            ours.step()
        torch.testing.assert_close(
            (params_of(ours), averages_of(ours), ours.grad_norm), (params_of(eager), averages, norm)
        )


def weights_of(optimizer):
    return [param.detach().clone() for param in params_of(optimizer)]


OPTIONS = {"max_grad_norm": 0.5, "ema_decay": 0.75}
HABITS = [
    *(DropsGradients, StartsLate, ClearsEachState, ReplacesAllState, WalksItsState, CountsEmptyStates),
    *(KeepsBareTensors, SharesOneState, RebindsData, MovesWithoutGradients, HasNoState),
]


@pytest.mark.parametrize("cls", HABITS)
def test_the_options_hold_whatever_the_habit(cls):
    ours, eager = pair(cls, **OPTIONS)
    train_both(ours, eager, weights_of(eager), range(4))


@pytest.mark.parametrize("cls", [DropsGradients, MovesWithoutGradients])
def test_gradients_may_come_from_a_closure(cls):
    ours, eager = pair(cls, **OPTIONS)
    train_both(ours, eager, weights_of(eager), range(4), with_closure=True)


@pytest.mark.parametrize("cls", [Momentum, KeepsBareTensors])
@pytest.mark.filterwarnings("error:the checkpoint holds")
def test_a_checkpoint_resumes_the_average(cls):
    ours, eager = pair(cls, backend="cpp", **OPTIONS)
    averages = weights_of(eager)
    with count_kernels() as launches:
        train_both(ours, eager, averages, range(2))
    saved = copy.deepcopy(ours.state_dict())
    if cls is Momentum:
        assert launches.kernels
        torch.testing.assert_close(saved["state"][1]["param_ema"], averages[1])
    resumed = oc.compile(cls(params_of(ours)), **OPTIONS)
    resumed.load_state_dict(saved)
    train_both(resumed, eager, averages, [3])


def test_a_step_that_raises_keeps_the_average():
    ours, eager = pair(RaisesHalfWay, **OPTIONS)
    averages = weights_of(eager)
    train_both(ours, eager, averages, [0])
    give_gradients(ours, 1)
    with pytest.raises(ZeroDivisionError):
        ours.step()
    torch.testing.assert_close(averages_of(ours), averages)


def test_a_closure_sees_the_average():
    (ours, eager), seen = pair(Momentum, **OPTIONS), []
    averages = weights_of(eager)
    train_both(ours, eager, averages, [0])
    ours.step(lambda: seen.extend(averages_of(ours)))
    torch.testing.assert_close(seen, averages)


def test_a_step_that_calls_itself_is_averaged_once():
    class Twice(Momentum):
        def step(self, is_first=True):
            super().step()
            if is_first:
                self.step(False)

    ours, eager = pair(Twice, **OPTIONS)
    train_both(ours, eager, weights_of(eager), range(2))


def test_a_class_without_state_can_skip():
    ours, eager = pair(HasNoState, skip_nonfinite=True)
    for param in params_of(ours):
        param.grad = torch.full_like(param, math.nan)
    ours.step()
    assert (ours.skipped_steps, ours.count) == (1, 0)
    torch.testing.assert_close(params_of(ours), params_of(eager))


class TakesTheLoss(Momentum):
    def step(self, loss):
        loss.backward()
        super().step()


class IgnoresItsClosure(Momentum):
    def step(self, closure=None):
        super().step()


def test_gradients_that_the_clip_cannot_see_are_an_error():
    ours, _ = pair(TakesTheLoss, max_grad_norm=1.0)
    with pytest.raises(ValueError, match="could not see"):
        ours.step(params_of(ours)[0].sum())
    ours, _ = pair(IgnoresItsClosure, max_grad_norm=1.0)
    give_gradients(ours, 0)
    with pytest.raises(ValueError, match="could not see"):
        ours.step(lambda: None)


def test_a_closure_may_drop_the_last_gradients_and_make_none():
    ours, eager = pair(Momentum, max_grad_norm=1.0)
    give_gradients(ours, 0)
    ours.step(ours.zero_grad)
    torch.testing.assert_close((params_of(ours), ours.grad_norm.item()), (params_of(eager), 0.0))


@pytest.mark.parametrize("option", [{"max_grad_norm": 1.0}, {"ema_decay": 0.5}])
def test_a_class_that_updates_in_the_backward_pass_refuses_the_options(option):
    library = pytest.importorskip("pytorch_optimizer")
    with pytest.raises(ValueError, match="does not update its weights in `step`"):
        oc.compile(library.LOMO(nn.Linear(2, 2)), **option)


def test_a_method_that_would_bypass_the_options_refuses_them():
    class InTwoParts(torch.optim.Optimizer):
        @torch.no_grad()
        def second_step(self):
            for param in self.param_groups[0]["params"]:
                param.sub_(param.grad)

        def step(self):
            self.second_step()

    param = nn.Parameter(torch.zeros(1))
    param.grad = torch.ones(1)
    optimizer = oc.compile(InTwoParts([param], {}))
    optimizer.second_step()
    oc.set_options(optimizer, max_grad_norm=0.5)
    with pytest.raises(ValueError, match="`second_step` would bypass them"):
        optimizer.second_step()
    optimizer.step()
    assert param.item() == pytest.approx(-1.5)


def test_a_method_called_grad_norm_is_not_replaced():
    class Measures(Momentum):
        def grad_norm(self):
            return 1.0

    with pytest.raises(ValueError, match="`grad_norm` of its own"):
        oc.compile(Measures(make_params()), max_grad_norm=1.0)
