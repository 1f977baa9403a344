"""A group overrides the options on storage and the decay of the average, whatever takes the step."""

import copy
import pickle
import re
from unittest import mock

import pytest
import torch
from support import assert_same, changes_nothing, make_params, params_of, set_grads, step_checked
from test_checkpoints import Plain, load, save
from test_inner_steps import Several, Sharp, innermost, library, sgd
from torch import bfloat16, float32, int8
from torch.optim import SGD, Optimizer

import optim_compile as oc
from optim_compile.adapters import core

pytestmark = pytest.mark.filterwarnings("error:the checkpoint holds", "ignore:torch.distributed is")


class Shrinking(SGD):
    """It moves the weights again after the inherited step."""

    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        for param in params_of(self):
            param.mul_(0.9)


def private(groups):
    optimizers = library("opacus.optimizers")
    return optimizers.DPOptimizer(sgd(groups), noise_multiplier=0.0, max_grad_norm=1e9, expected_batch_size=1)


def several(groups):
    optimizer = Several([group["params"][0] for group in groups][:2])
    optimizer.parts[1].add_param_group(groups[2])
    optimizer.param_groups.append(groups[2])
    for own, given in zip(optimizer.param_groups, groups):
        own.update(given)
    return optimizer


COMPILED = {
    "rule": sgd,
    "traced": Plain,
    "Muon": lambda groups: torch.optim.Muon(groups),
    "subclass": lambda groups: Shrinking(groups, lr=0.1, momentum=0.9),
    "SAM": Sharp,
    "SAM in parts": Sharp,
    "SAM of a subclass": lambda groups: Sharp(groups, lambda x: Shrinking(x, lr=0.1, momentum=0.9)),
    "Lookahead": lambda groups: library().Lookahead(sgd(groups), k=2),
    "nested": lambda groups: library().Lookahead(library().OrthoGrad(sgd(groups)), k=2),
    "Opacus": private,
    "several": several,
}
EAGER = {"for-loop": lambda groups, **options: oc.SGD(groups, lr=0.1, momentum=0.9, **options)}
WITHOUT_RULE = "traced", "Muon"
every_kind = pytest.mark.parametrize("kind", [*EAGER, *COMPILED])


class Run:
    """Each parameter has a group, with the keys of `overrides`."""

    def __init__(self, kind, overrides, dtype=float32, shapes=((3, 4), (2, 2), (4, 2)), **options):
        self.kind, self.model = kind, torch.nn.ParameterList(make_params(shapes, dtype))
        groups = [{"params": [param], **own} for param, own in zip(self.model, overrides)]
        is_eager = kind in EAGER
        self.optimizer = EAGER[kind](groups, **options) if is_eager else COMPILED[kind](groups)
        if not is_eager:
            oc.compile(self.optimizer, **options)
        self.steps, self.averages = 0, {}

    def backward(self):
        set_grads(self.model, self.steps)
        for param in self.model if self.kind == "Opacus" else ():
            param.grad_sample, param.summed_grad = param.grad[None].clone(), None

    def step(self, decays=()):
        """Keeps the averages that `decays` ask for, in plain torch."""
        self.steps += 1
        averaged = [(param, decay) for param, decay in zip(self.model, decays) if decay is not None]
        for param, _ in averaged:
            self.averages.setdefault(param, param.detach().clone())
        self.backward()
        if self.kind == "SAM in parts":
            self.optimizer.first_step()
            self.backward()
            self.optimizer.second_step()
        else:
            self.optimizer.step(*[self.backward] * self.kind.startswith("SAM"))
        for param, decay in averaged:
            self.averages[param].lerp_(param.detach(), 1 - decay)

    def check(self):
        expected = [self.averages.get(param, param.detach()).clone() for param in self.model]
        torch.testing.assert_close(list(oc.ema_state_dict(self.optimizer, self.model).values()), expected)
        with oc.ema_weights(self.optimizer, self.model):
            torch.testing.assert_close([param.detach() for param in self.model], expected)
        states = {id(x.state): x.state for x in (self.optimizer, self.inner)}.values()
        counts = [sum("param_ema" in state.get(param, ()) for state in states) for param in self.model]
        assert counts == [param in self.averages for param in self.model]

    @property
    def inner(self):
        return innermost(self.optimizer)


@every_kind
@pytest.mark.parametrize("decay", [None, 0.5])
def test_each_group_is_averaged_once_with_its_own_decay(decay, kind):
    run = Run(kind, [{"ema_decay": 0.75}, {"ema_decay": None}, {}], ema_decay=decay)
    for _ in range(2):
        run.step([0.75, None, decay])
    run.check()
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    run.step([0.75, None, decay])
    run.check()


@every_kind
def test_a_decay_may_come_change_and_go_between_steps(kind):
    run = Run(kind, [{}] * 3)
    run.step()
    group = run.optimizer.param_groups[1]
    for decay in (0.5, 0, 0.25, None, 0.75):
        group["ema_decay"] = decay
        run.step([None, decay])
    del group["ema_decay"]
    run.step()
    run.check()


@pytest.mark.parametrize("kind", ["for-loop", "rule", "traced", "subclass"])
def test_a_new_group_brings_its_decay(kind):
    run = Run(kind, [{}, {}])
    run.step()
    run.optimizer.add_param_group({"params": [run.model[2]], "ema_decay": 0.5})
    run.step([None, None, 0.5])
    run.check()


def test_a_group_overrides_the_decay_that_an_inner_optimizer_was_given():
    model = torch.nn.ParameterList(make_params())
    groups = [{"params": [model[0]], "ema_decay": 0.75}, {"params": model[1:]}]
    optimizer = oc.compile(Sharp(groups, lambda x: oc.SGD(x, lr=0.1, momentum=0.9, ema_decay=0.5)))
    before = [param.detach().clone() for param in model]
    set_grads(model, 0)
    optimizer.step(lambda: set_grads(model, 1))
    expected = [old.lerp(new.detach(), 1 - x) for old, new, x in zip(before, model, (0.75, 0.5, 0.5))]
    torch.testing.assert_close(list(oc.ema_state_dict(optimizer, model).values()), expected)
    assert not any("param_ema" in state for state in optimizer.state.values())


@pytest.mark.parametrize("kind", ["for-loop", "rule", "traced", "Muon", "subclass"])
def test_a_distributed_checkpoint_has_averages_only_for_the_groups_that_keep_them(kind, tmp_path):
    first, resumed = (Run(kind, [{"ema_decay": 0.75}, {"ema_decay": None}, {}]) for _ in range(2))
    first.step()
    first.optimizer.zero_grad()
    save(first.model, first.optimizer, tmp_path, flatten=True)
    load(resumed.model, resumed.optimizer, tmp_path, flatten=True)
    assert_same(resumed.optimizer, first.optimizer, rtol=0, atol=0)
    assert ["param_ema" in resumed.optimizer.state[param] for param in resumed.model] == [True, False, False]


@pytest.mark.parametrize("kind", ["for-loop", "rule", "traced", "Muon", "subclass", "Lookahead"])
def test_a_load_keeps_the_optimizers_own_overrides(kind):
    first, second = Run(kind, [{"ema_decay": 0.75}, {}, {}]), Run(kind, [{}, {"ema_decay": 0.5}, {}])
    first.step()
    with pytest.warns(UserWarning, match="the checkpoint holds an average"):
        second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert [group.get("ema_decay") for group in second.optimizer.param_groups] == [None, 0.5, None]


@pytest.mark.parametrize("kind", [kind for kind in (*EAGER, *COMPILED) if kind not in WITHOUT_RULE])
def test_storage_follows_each_group_and_its_changes(kind):
    run = Run(kind, [{"state_dtype": None}, {}, {}], state_dtype=bfloat16)

    def dtypes():
        run.step()
        owners = getattr(run.optimizer, "parts", [run.inner])
        return [x.state[param]["momentum_buffer"].dtype for x in owners for param in params_of(x)]

    assert dtypes() == [float32, bfloat16, bfloat16]
    del run.optimizer.param_groups[0]["state_dtype"]
    run.optimizer.param_groups[1]["state_dtype"] = None
    assert dtypes() == [bfloat16, float32, bfloat16]


@pytest.mark.parametrize("kind", ["subclass", "Lookahead", "nested", "Opacus"])
def test_packed_state_of_an_inner_step_resumes_bit_for_bit(kind):
    overrides = [{"state_dtype": int8, "master_weights": True}]
    first, resumed = (Run(kind, overrides, bfloat16, [(70, 70)]) for _ in range(2))
    for _ in range(2):
        first.step()
    resumed.steps = first.steps
    resumed.model.load_state_dict(first.model.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    for run in (first, resumed):
        run.step()
    assert_same(resumed.inner, first.inner, rtol=0, atol=0)
    assert resumed.inner.state[resumed.model[0]]["momentum_buffer"].dtype is int8
    assert not oc.master_state_dict(resumed.optimizer, resumed.model)["0"].equal(resumed.model[0].float())


def test_a_group_steps_as_an_optimizer_with_its_options_would():
    shapes, packed = [(70, 70)] * 2, {"state_dtype": int8, "master_weights": True}
    first, second = make_params(shapes, bfloat16)
    mixed = oc.AdamW([{"params": [first], **packed}, {"params": [second]}], fused=True)
    whole, plain = (oc.AdamW(make_params(shapes, bfloat16), fused=True, **x) for x in (packed, {}))
    for seed in range(3):
        for optimizer in (mixed, whole, plain):
            set_grads(params_of(optimizer), seed)
            step_checked(optimizer, "fused", optimizer.step)
        mixed = pickle.loads(pickle.dumps(mixed))
    for index, alike in enumerate((whole, plain)):
        ours, expected = ([params_of(x)[index], x.state[params_of(x)[index]]] for x in (mixed, alike))
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", WITHOUT_RULE)
@pytest.mark.parametrize("override", [{"state_dtype": int8}, {"master_weights": True}], ids=str)
def test_storage_in_a_group_is_refused_without_a_rule(override, kind):
    with pytest.raises(ValueError, match="has no rule"):
        Run(kind, [{}, override, {}])
    run = Run(kind, [{}, {"state_dtype": None}, {}])
    run.optimizer.param_groups[0].update(override)
    with changes_nothing(run.optimizer), pytest.raises(ValueError, match="has no rule"):
        run.step()


@pytest.mark.parametrize("kind", ["for-loop", "rule", "traced", "Muon", "subclass", "SAM"])
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("ema_decay", 1, True),
        ("ema_decay", 0.5, 1.5),
        ("state_dtype", None, [int8]),
        ("master_weights", False, None),
        ("stochastic_rounding", False, 0),
    ],
)
def test_a_bad_value_is_refused_before_anything_changes(name, good, bad, kind):
    message = f"{name} must be .*, not {re.escape(repr(bad))}"
    with pytest.raises(ValueError, match=message):
        Run(kind, [{name: bad}, {}, {}])
    run = Run(kind, [{name: good}, {}, {}])
    run.step()
    run.optimizer.param_groups[0][name] = bad
    with changes_nothing(run.optimizer), pytest.raises(ValueError, match=message):
        run.step()


def test_a_differentiable_optimizer_refuses_a_groups_options():
    groups = [{"params": make_params(), "ema_decay": 0.5}]
    with pytest.raises(ValueError, match="differentiable"):
        oc.SGD(copy.deepcopy(groups), differentiable=True)
    with pytest.raises(ValueError, match="differentiable"):
        oc.compile(SGD(groups, differentiable=True))


class WithDefault(Plain):
    def __init__(self, params):
        Optimizer.__init__(self, params, {"lr": 0.1, "ema_decay": 0.9, "state_dtype": "own"})


class Reading(SGD):
    def step(self):
        super().step()
        self.seen = [(group.get("ema_decay"), group.get("state_dtype")) for group in self.param_groups]


class Holding(Optimizer):
    def __init__(self, params):
        super().__init__(params, {"ema_decay": 0.9, "state_dtype": "own"})
        self.base = sgd(self.param_groups)

    def step(self):
        self.base.step()


@pytest.mark.parametrize("cls", [WithDefault, Reading, Holding])
def test_a_key_that_belongs_to_the_class_is_no_option(cls):
    model = torch.nn.ParameterList(make_params())
    optimizer = oc.compile(cls([{"params": list(model), "ema_decay": 0.5, "state_dtype": "mine"}]))
    set_grads(model, 0)
    optimizer.step()
    with pytest.raises(ValueError, match="keeps no average"):
        oc.ema_state_dict(optimizer, model)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["ema_decay"] = 0.25
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["ema_decay"] == 0.25


@pytest.mark.parametrize("is_inner", [True, False])
def test_an_override_that_a_wrapper_would_miss_is_refused(is_inner):
    optimizer = Sharp(make_params())
    optimizer.param_groups = [dict(group) for group in optimizer.param_groups]
    holder, override = (
        (optimizer.base, {"ema_decay": 0.5}) if is_inner else (optimizer, {"state_dtype": int8})
    )
    holder.param_groups[0].update(override)
    with pytest.raises(ValueError, match="does not share its groups"):
        oc.compile(optimizer)


@pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")
@pytest.mark.parametrize(
    ("cls", "override", "cause"),
    [
        (oc.SGD, {"ema_decay": 0.5}, "would start its `param_ema`"),
        (oc.Muon, {"ema_decay": 0.5}, "would start its `param_ema`"),
        (oc.SGD, {"state_dtype": bfloat16}, "would convert its state"),
    ],
)
def test_a_new_override_needs_a_step_before_a_capture(cls, override, cause):
    """Meta tensors stand for those on a card."""
    params = make_params([(4, 3)] * 2, device="meta")
    optimizer = cls([{"params": [param]} for param in params], momentum=0.9)
    set_grads(params, 0)
    optimizer.step()
    optimizer.param_groups[1].update(override)
    capturing = mock.patch.object(core, "is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match=rf"param_groups\[1\].* {cause}"), capturing:
        optimizer.step()
    assert set(optimizer.state[params[1]]) == {"momentum_buffer"}
    assert optimizer.state[params[1]]["momentum_buffer"].dtype is float32
