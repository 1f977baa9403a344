"""Checkpoints as trainers use them: through torch.distributed.checkpoint, and with odd groups and state."""

import copy
import inspect
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_same, changes_nothing, make_params, params_of, set_grads, step_checked
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import optim_compile as oc
from optim_compile import optimizers

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:the checkpoint holds no average"
)


class Plain(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                if not state:
                    state["sum"] = torch.zeros_like(param)
                param.sub_(state["sum"].add_(param.grad), alpha=group["lr"])


BUILDS = {
    "eager": lambda params, **options: oc.AdamW(params, **options),
    "compiled": lambda params, **options: oc.compile(torch.optim.AdamW(params), **options),
    "stateless": lambda params, **options: oc.SGD(params, fused=True, **options),
    "Adagrad": lambda params, **options: oc.Adagrad(params, fused=True, **options),
    "compiled Adagrad": lambda params, **options: oc.compile(torch.optim.Adagrad(params), **options),
    "Muon": lambda params, **options: oc.Muon(params, **options),
    "traced": lambda params, **options: oc.compile(Plain(params), **options),
}
every_build = pytest.mark.parametrize("build", BUILDS)
either_form = pytest.mark.parametrize("flatten", [False, True], ids=["nested", "flattened"])


def make(build, seed=0, **options):
    torch.manual_seed(seed)
    model = torch.nn.ParameterList([torch.randn(3, 4), torch.randn(2, 2)])
    return model, BUILDS[build]([{"params": [param]} for param in model], **options)


def train(optimizer, seeds):
    for seed in seeds:
        set_grads(params_of(optimizer), seed)
        if seed == 1 and hasattr(optimizer, "skipped_steps"):
            params_of(optimizer)[0].grad.fill_(math.nan)
        optimizer.step()
        optimizer.zero_grad()


def save(model, optimizer, folder, flatten):
    state = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flatten))
    dcp.save(dict(zip(("model", "optimizer"), state)), checkpoint_id=folder, no_dist=True)


def load(model, optimizer, folder, flatten, is_partial=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options)))
    planner = dcp.DefaultLoadPlanner(allow_partial_load=is_partial)
    dcp.load(state, checkpoint_id=folder, planner=planner, no_dist=True)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=options,
    )


@every_build
@pytest.mark.parametrize("between", ["nothing", "a copy", "a round trip"])
def test_the_dummy_step_does_not_start_the_average(between, build):
    model, optimizer = make(build, ema_decay=0.75)
    saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer))
    if between == "a copy":
        model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    elif between == "a round trip":
        model, optimizer = make(build, ema_decay=0.75)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        set_optimizer_state_dict(model, optimizer, saved)
    weights = make(build, seed=1)[0].state_dict()
    model.load_state_dict(weights)
    torch.testing.assert_close(oc.ema_state_dict(optimizer, model), weights, rtol=0, atol=0)
    train(optimizer, [0])
    expected = {name: weights[name].lerp(value, 0.25) for name, value in model.state_dict().items()}
    torch.testing.assert_close(dict(oc.ema_state_dict(optimizer, model)), expected)


@every_build
@either_form
def test_a_resume_keeps_all_that_the_options_keep(build, flatten, tmp_path):
    options = {"ema_decay": 1.0, "skip_nonfinite": True}
    if build not in ("Muon", "traced"):
        options |= {"state_dtype": torch.bfloat16, "ema_decay": 0.5}
    (model, first), (other, resumed) = (make(build, seed, **options) for seed in (0, 1))
    train(first, range(3))
    save(model, first, tmp_path, flatten)
    load(other, resumed, tmp_path, flatten)
    assert resumed.skipped_steps.item() == 1
    for optimizer in (first, resumed):
        train(optimizer, [3, 4])
    assert_same(resumed, first, rtol=0, atol=0)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("build", ["eager", "compiled", "Adagrad"])
@either_form
@pytest.mark.parametrize("how", ["from disk", "from memory"])
def test_options_can_be_turned_on_at_a_resume(how, flatten, build, tmp_path):
    options = {"ema_decay": 0.5, "skip_nonfinite": True, "state_dtype": torch.float32, "max_grad_norm": 1.0}
    (model, first), (other, resumed) = make(build), make(build, 1, **options, stochastic_rounding=True)
    train(first, [0, 2])
    if how == "from disk":
        save(model, first, tmp_path, flatten)
        load(other, resumed, tmp_path, flatten, is_partial=True)
    else:
        form = StateDictOptions(flatten_optimizer_state_dict=flatten)
        saved = copy.deepcopy(get_optimizer_state_dict(model, first, options=form))
        oc.set_options(resumed, skip_nonfinite=False)  # torch wants each key of a flattened group
        set_optimizer_state_dict(other, resumed, saved, options=form)
        oc.set_options(resumed, skip_nonfinite=True)
        other.load_state_dict(model.state_dict())
    oc.set_options(first, **options)
    for optimizer in (first, resumed):
        train(optimizer, [1, 3])
    assert resumed.skipped_steps.item() == 1
    torch.testing.assert_close(
        *([*m, *oc.ema_state_dict(o, m).values()] for m, o in ((model, first), (other, resumed)))
    )


@pytest.mark.parametrize("name", optimizers.__all__)
def test_loading_adds_no_group_key(name):
    optimizer = getattr(oc, name)(
        make_params([(2, 3)]), **({} if name == "LBFGS" else {"skip_nonfinite": True})
    )
    keys = set(optimizer.param_groups[0])
    for _ in range(2):
        optimizer.load_state_dict(optimizer.state_dict())
        assert set(optimizer.param_groups[0]) == set(optimizer.state_dict()["param_groups"][0]) == keys
    assert set(copy.deepcopy(optimizer).param_groups[0]) == keys


@pytest.mark.one_in(2)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor", "Muon"])
def test_an_empty_group_survives_a_resume(name, fused):
    def make_with(groups):
        model = torch.nn.ParameterList(make_params([(2, 3)]))
        return model, getattr(oc, name)([*groups, {"params": list(model)}], fused=fused, skip_nonfinite=True)

    (model, ours), (_, expected) = make_with([{"params": []}]), make_with([])
    for optimizer in (ours, expected):
        train(optimizer, [0, 1])
    set_optimizer_state_dict(model, ours, get_optimizer_state_dict(model, ours))
    for optimizer in (ours, expected):
        set_grads(params_of(optimizer), 2)
        step_checked(optimizer, "fused" if fused else "for-loop")
    assert_same(ours, expected, rtol=0, atol=0)
    assert ours.skipped_steps.item() == 1


@pytest.mark.parametrize("name", [name for name in optimizers.__all__ if name != "LBFGS"])
def test_foreign_entries_in_the_state_pass_through(name):
    foreign = {"epoch": 7, "losses": torch.ones(3), "best": {"step": 2.5}, "note": "text"}
    ours, expected = (getattr(oc, name)(make_params([(2, 3)]), fused=True) for _ in range(2))
    ours.state.update(foreign)
    for optimizer in (ours, expected):
        (param,) = params_of(optimizer)
        oc.set_options(optimizer, ema_decay=None if name == "SparseAdam" else 0.5)
        oc.set_options(optimizer, state_dtype=None if name == "Muon" else torch.bfloat16)
        for _ in range(2):
            optimizer.load_state_dict(optimizer.state_dict())
            param.grad = torch.ones(2, 3).to_sparse(1) if name == "SparseAdam" else torch.ones(2, 3)
            step_checked(optimizer, "fused")
    assert_same(ours, expected, rtol=0, atol=0)
    saved = copy.deepcopy(ours).state_dict()["state"]
    assert {key: repr(saved[key]) for key in foreign} == {key: repr(x) for key, x in foreign.items()}


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"ema_decay": 0.9}),
        (torch.float16, {"state_dtype": torch.bfloat16}),
        (torch.float32, {"stochastic_rounding": True}),
    ],
)
def test_state_that_torch_has_cast_is_refused(dtype, options):
    first = oc.compile(torch.optim.AdamW(make_params(dtype=dtype)), **options)
    train(first, [0])
    second = torch.optim.AdamW(params_of(first))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    with changes_nothing(second), pytest.raises(ValueError, match="and then load the checkpoint"):
        oc.compile(second, **options)
    assert type(second) is torch.optim.AdamW
    with pytest.raises(ValueError, match="and then load the checkpoint"):
        oc.set_options(oc.compile(second), **options)


def test_what_torch_loads_whole_is_taken_up():
    options = {"ema_decay": 0.9, "skip_nonfinite": True}
    first = oc.compile(torch.optim.AdamW(make_params()), **options)
    train(first, range(3))
    second = torch.optim.AdamW(copy.deepcopy(params_of(first)))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for optimizer in (first, oc.compile(second, **options)):
        train(optimizer, [3])
    assert_same(second, first, rtol=0, atol=0)
    assert second.skipped_steps.item() == 1


@pytest.mark.parametrize("name", [name for name in optimizers.__all__ if hasattr(torch.optim, name)])
def test_each_class_is_an_instance_of_its_namesake(name):
    optimizer = getattr(oc, name)(make_params([(2, 3)]))
    stock = {cls for cls in vars(torch.optim).values() if inspect.isclass(cls) and isinstance(optimizer, cls)}
    assert stock == set(getattr(torch.optim, name).__mro__) - {object}
