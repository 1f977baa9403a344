"""A compiled function that is called again with something that is part of its optimizer."""

from types import SimpleNamespace

import pytest
import torch
from support import Pair, assert_same, make_params, params_of, set_grads, step_checked

pytestmark = pytest.mark.usefixtures("graphs")


def state(optimizer, index=0, key="exp_avg"):
    return optimizer.state[params_of(optimizer)[index]][key]


def unrelated(optimizer):
    return torch.ones(3)


ALIASES = {
    "state": [unrelated, lambda o: state(o, 1), lambda o: state(o, 1, "exp_avg_sq"), unrelated],
    "views of state": [unrelated, lambda o: state(o)[0], lambda o: state(o)[2], lambda o: state(o, 2)[1]],
    "parameter": [unrelated, lambda o: params_of(o)[1].detach(), lambda o: params_of(o)[0].detach()[1]],
    "strided": [unrelated, lambda o: params_of(o)[0].data[1:, 2], lambda o: state(o)[1:].t()],
    "gradient": [unrelated, lambda o: params_of(o)[1].grad, lambda o: params_of(o)[0].grad[1]],
    "hyperparameter": [lambda o: torch.ones(()), lambda o: o.param_groups[0]["lr"].view(())],
    "counter": [lambda o: torch.ones(()), lambda o: state(o, 1, "step")],
}


def reads(optimizer, tensor):
    before = tensor * 1
    optimizer.step()
    return tensor - before


def writes_before(optimizer, tensor):
    tensor.mul_(0.5)
    optimizer.step()


def writes_after(optimizer, tensor):
    optimizer.step()
    tensor.mul_(0.5)


def new_pair():
    def groups(device):
        return [{"params": make_params([(4, 3), (3,), (2, 3)]), "lr": torch.tensor(0.1)}]

    pair = Pair("Adam", "compiled", groups)
    pair.step()
    return pair


def call_both(pair, compiled, function, argument):
    pair.steps += 1
    pair.change(lambda _, params: set_grads(params, pair.steps))
    results = []
    step_checked(pair.ours, "compiled", lambda: results.append(compiled(pair.ours, argument(pair.ours))))
    torch.testing.assert_close(results[0], function(pair.stock, argument(pair.stock)))
    assert_same(pair.ours, pair.stock)
    torch.testing.assert_close(*([param.grad for param in params_of(side)] for side in pair.both))


def cases():
    quick = {("views of state", reads), ("parameter", writes_before)}
    for kind in ALIASES:
        for function in (reads, writes_before, writes_after):
            marks = () if (kind, function) in quick else pytest.mark.slow
            yield pytest.param(kind, function, "inductor", marks=marks)
        yield kind, writes_before, "aot_eager"


@pytest.mark.parametrize(("kind", "function", "backend"), list(cases()))
def test_an_argument_that_is_part_of_the_optimizer(kind, function, backend):
    pair, compiled = new_pair(), torch.compile(function, fullgraph=True, backend=backend)
    for argument in ALIASES[kind]:
        call_both(pair, compiled, function, argument)


GLOBAL = None


@pytest.mark.parametrize("place", ["global", "attribute"])
def test_a_global_or_an_attribute(place):
    holder = SimpleNamespace()

    def train(optimizer, unused):
        writes_before(optimizer, GLOBAL if place == "global" else holder.tensor)

    def placing(argument):
        def put(optimizer):
            global GLOBAL
            GLOBAL = holder.tensor = argument(optimizer)

        return put

    pair, compiled = new_pair(), torch.compile(train, fullgraph=True, backend="aot_eager")
    for argument in ALIASES["views of state"][:3]:
        call_both(pair, compiled, train, placing(argument))


def test_the_same_tensor_with_another_optimizer():
    first, second = new_pair(), new_pair()
    tensors = {side: state(of, 1) for pair in (first, second) for side, of in zip(pair.both, second.both)}
    compiled = torch.compile(writes_before, fullgraph=True, backend="aot_eager")
    for pair in (first, second):
        call_both(pair, compiled, writes_before, tensors.get)


def test_a_group_or_a_parameter_that_is_changed_under_another_name():
    def set_rate(optimizer, group):
        group["weight_decay"] = 0.5
        optimizer.step()

    def drop_gradient(optimizer, param):
        param.grad = None
        optimizer.step()

    for function, arguments in [
        (set_rate, [lambda o: dict(o.param_groups[0]), lambda o: o.param_groups[0]]),
        (drop_gradient, [lambda o: make_params([(3,)])[0], lambda o: params_of(o)[1]]),
    ]:
        pair, compiled = new_pair(), torch.compile(function, fullgraph=True, backend="aot_eager")
        for argument in arguments:
            call_both(pair, compiled, function, argument)


def test_a_numpy_array_over_state():
    def train(optimizer, array):
        return reads(optimizer, torch.from_numpy(array))

    pair, compiled = new_pair(), torch.compile(train, fullgraph=True, backend="aot_eager")
    for argument in ALIASES["state"][:2]:
        call_both(pair, compiled, train, lambda optimizer, of=argument: of(optimizer).numpy())


def test_new_tensors_schedules_and_optimizers_share_one_graph(graphs):
    compiled, data = torch.compile(reads, fullgraph=True, backend="aot_eager"), torch.randn(4, 3)
    for pair in (new_pair(), new_pair()):
        schedulers = [torch.optim.lr_scheduler.OneCycleLR(side, 0.1, total_steps=9) for side in pair.both]
        for row in data:
            call_both(pair, compiled, reads, lambda optimizer, row=row: row)
            for scheduler in schedulers:
                scheduler.step()
    assert graphs() == 1
