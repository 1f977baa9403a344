"""A replay does what Python would do, or it leaves the step to Python.

Each case is a step that once fooled the interpreter, or that comes close to one that did.
"""

import enum
import gc
import math
import warnings
import weakref
from collections.abc import Callable
from contextlib import contextmanager
from types import SimpleNamespace

import numpy
import pytest
import torch
from random_steps import Snapshot, agree, observe, public
from torch.nn import Parameter

import optim_compile as oc
from optim_compile.recording.account import Route
from optim_compile.recording.fusion import planning

STEPS = 6
SHAPES = [(4,), (2, 3), (5,), (3, 2)]
CASES = {}


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setattr(planning, "load_kernel", lambda *_: "kernels are off")


def replayed(step=None, /, **options):
    """Registers a step. `before(optimizer, index)` runs ahead of each call, and may return its arguments."""
    if step is None:
        return lambda step: replayed(step, **options)
    CASES[step.__name__] = SimpleNamespace(**{"step": step, "before": None, "refusal": None} | options)
    return step


def refused(refusal, **options):
    return replayed(refusal=refusal, **options)


class Base(torch.optim.Optimizer):
    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        super().__init__([Parameter(torch.randn(shape, generator=generator)) for shape in SHAPES], {})
        self.params, self.count = self.param_groups[0]["params"], 0
        for at, p in enumerate(self.params):
            p.label = f"p{at}"

    def descend(self, rate=0.1):
        for p in self.params:
            if p.grad is not None:
                p.sub_(p.grad, alpha=rate)


def optimizer_with(step):
    return type("Custom", (Base,), {"step": torch.no_grad()(step)})()


def set_gradients(optimizer, index):
    generator = torch.Generator().manual_seed(index + 1)
    for p in optimizer.params:
        p.grad = torch.randn(p.shape, generator=generator).to(p.dtype)


def history_of(case, optimizer):
    """Yields all that can be seen after each step."""
    for index in range(STEPS):
        set_gradients(optimizer, index)
        arguments = case.before(optimizer, index) if case.before else None
        with torch.enable_grad():
            seen = observe(optimizer.step, arguments or ()) | {"grad mode": torch.is_grad_enabled()}
        snapshot = Snapshot(optimizer.params)
        for name, value in (seen | {"optimizer": public(optimizer)}).items():
            snapshot.add(name, value)
        yield snapshot.facts


def at_first(**makers):
    """Gives the optimizer attributes before its first step."""

    def before(optimizer, index):
        for name, make in makers.items() if index == 0 else ():
            setattr(optimizer, name, make(optimizer))

    return before


CARRIED = "depends on another"

# Totals.


@replayed
def a_total_of_sizes(self):
    total = 0
    for p in self.params:
        total += p.numel() if p.dim() > 1 else 1
        total = total + sum([size for size in p.shape])
    self.descend(1 / total)


@refused(CARRIED)
def a_running_offset(self):
    total = 0
    for p in self.params:
        offset = total
        total = offset + p.numel()
        p.add_(offset)


@refused(CARRIED)
def an_alternating_total(self):
    total = 0
    for p in self.params:
        total = -total + p.numel()
    self.descend(total)


@refused(CARRIED)
def a_total_with_a_default(self):
    total = 0
    for p in self.params:
        total = (total and 100) + p.numel()
    self.descend(total)


@replayed
def a_sum_of_floats_rounds_as_this_python_does(self):
    self.total = sum([1e16, *(0.2 * p.numel() for p in self.params), -1e16])
    self.descend()


def drop_the_wide_gradient(optimizer, index):
    if index == 0:
        optimizer.params[0].data = optimizer.params[0].data.double()
        set_gradients(optimizer, index)
    if index > 2:
        optimizer.params[0].grad = None


@replayed(before=drop_the_wide_gradient)
def a_total_loses_its_widest_term(self):
    total = 0
    for p in self.params:
        if p.grad is not None:
            total = total + p.grad.sum()
    self.total = total


# One member's values, and those of its kind.


@replayed
def the_rank_of_the_first_parameter(self):
    rank = [p for p in self.params if p.grad is not None][0].dim()  # noqa: RUF015
    self.descend(0.1 * rank)


@refused("singles out")
def a_slice_left_by_a_search(self):
    for p in self.params:
        part = slice(p.dim())
        break
    for p in self.params:
        p.add_(sum((1, 2, 3)[part]))


@replayed
def a_reduction_that_keeps_all_dimensions(self):
    for p in self.params:
        self.state[p]["norm"] = torch.linalg.vector_norm(p.grad, keepdim=True)
        self.state[p]["sum"] = p.grad.norm(keepdim=True)


@refused("svd")
def a_norm_whose_meaning_depends_on_the_rank(self):
    for p in self.params:
        p.sub_(p.grad / torch.linalg.norm(p.grad, 2) / torch.linalg.norm(p.grad, ord=1))


def negative_counters(optimizer, index):
    for p in optimizer.params:
        optimizer.state[p]["step"] = torch.tensor(-1.0)


@replayed(before=negative_counters)
def a_counter_of_minus_one(self):
    for p in self.params:
        self.state[p]["twice"] = self.state[p]["step"].item() * 2


# Types that change.


@replayed
def a_table_with_a_gap(self):
    self.count += 1
    rate = (None, 0.1, 0.2)[self.count % 3]
    self.is_resting = rate is None
    self.descend()


@replayed(before=at_first(_start=lambda _: numpy.int64(1)))
def a_numpy_start_counts_in_integers(self):
    for at, p in enumerate(self.params, self._start):
        self.state[p]["place"] = at


@refused("TypeError")
def a_fractional_start(self):
    for at, p in enumerate(self.params, 0.5):
        p.add_(at)


@refused("isinstance")
def a_legacy_tensor_type(self):
    for p in self.params:
        p.add_(1 if isinstance(p.grad * 2, torch.FloatTensor) else 2)


@replayed
def sorting_in_a_changing_direction(self):
    self.count += 1
    self.descend(sorted([0.1, 0.2], reverse=self.count % 2)[0])


# Iterators.


@refused("changes a list")
def reversed_sees_changes(self):
    values = [1, 2, 3]
    for value in reversed(values):
        values[0] = value + 1
        self.last = value


@refused("changes a list")
def enumerate_sees_new_items(self):
    values = [*self.params, None]
    for _, value in enumerate(values):
        if value is None:
            values.append(1)
        elif type(value) is int:
            self.count += 1


@refused("zips")
def zip_of_an_ended_iterator(self):
    ended = iter([])
    list(ended)
    self.count += len(list(zip(ended, [1, 2])))


@refused("raises")
def a_dictionary_grows_before_its_first_item(self):
    table = {"a": 1}
    keys = iter(table)
    table["b"] = 2
    self.first = next(keys)


@replayed
def iterators_of_all_sorts(self):
    pairs = [(p, p.grad) for p in self.params if p.grad is not None]
    params, grads = zip(*pairs)
    rates = {name: 0.1 * at for at, name in enumerate(reversed("abc"))}
    first, *rest = map(abs, filter(None, rates.values()))
    if any(p.is_complex() for p in params) or not all(g is not None for g in grads):
        return None
    for at in range(len(params)):
        params[at].sub_(grads[at], alpha=first + rest[-1])
    return f"{len(rates):>3} {next(iter(rates))}"


# Each Python compiles these in its own way.


class Halving:
    def rate(self, base, /, *more, scale=1.0, **options):
        return (base + sum(more)) * scale / 2 + len(options)


class Quartering(Halving):
    def rate(self, base):
        return super().rate(base, 0.5, scale=0.5, base=0)


@replayed
def statements_of_all_sorts(self):
    def advance(by: int = 1, *, twice=False):
        nonlocal count
        count += by + by * twice

    count, low, high = self.count, 1, 2
    advance(twice=True)
    low, high = high, low
    while (low := low + 1) < 5:
        assert 0 < high < low, "never"
    for _ in "ab":
        continue
    else:
        del high
    try:
        self.count = count
    except KeyError:
        self.count = None
    self.descend(Quartering().rate(-low))
    return [1, 2, 3][1:], (*"ab", +count, ~low), {**{"a": 1}, "b": "" in ""}  # noqa: RUF060


@replayed
def comprehensions_that_shadow_a_variable(self):
    p, scale = 0.1, 2
    grads = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
    steps = [lambda g=g: g * scale for g in grads]
    if any([g.is_sparse for g in grads]):
        return None
    for param, step in zip(self.params, steps):
        param.sub_(step(), alpha=sum([p * size for size in param.shape]))
    return p


@replayed
def a_generator_of_parameters(self):
    def with_gradients():
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    yield p, p.grad

    dtype = next(with_gradients())[0].dtype
    for p, grad in with_gradients():
        p.sub_(grad.to(dtype))


# Errors that Python raises.


@refused("TypeError")
def an_argument_given_twice(self):
    self.descend(0.1, rate=0.2)


@refused("range")
def ranges_do_not_add(self):
    for _ in range(len(self.params)) + range(len(self.params)):
        pass


@refused("TypeError")
def a_missing_argument(self):
    Base.descend()


@refused("TypeError")
def a_keyword_for_a_builtin(self):
    self.count = len(value=self.params)


@refused("TypeError")
def a_keyword_that_is_no_string(self):
    self.count = (lambda **options: len(options))(**{1: 2})


@refused("TypeError")
def map_without_a_list(self):
    self.count = len(list(map(abs)))


class Returning:
    def __init__(self):
        return 1


@refused("TypeError")
def a_constructor_that_returns(self):
    Returning()


@refused("TypeError")
def a_list_times_a_numpy_float(self):
    self.rates = [1.0] * numpy.float64(2)


def break_a_gradient(optimizer, index):
    optimizer.params[1].grad *= index < 3


@refused("", before=break_a_gradient)
def an_op_that_fails_inside_try(self):
    for p in self.params:
        if p.dim() == 2:
            try:
                p.add_(torch.linalg.inv(p.grad[:2, :2]).sum())
            except RuntimeError:
                p.add_(1)


@refused("", before=break_a_gradient)
def an_op_that_fails_half_way(self):
    self.count += 1
    for p in self.params:
        p.add_(1)
        if p.dim() == 2:
            p.add_(torch.linalg.inv(p.grad[:2, :2]).sum())


# Sets.


@replayed
def membership_of_a_set(self):
    self.descend(0.1 if "a" in {"a", "b", "c", self.count} and not set() else 0.2)


@refused("set")
def a_set_changes_through_another_name(self):
    seen = other = set()
    other |= {1}
    self.descend(0.1 if 1 in seen else 0.2)


@refused("set")
def a_set_as_text(self):
    return f"{ {1} }"


# The user's code must not run while tracing, nor be taken for a constant.

SETTINGS = {"sign": 1}


def flip_the_sign(optimizer, index):
    SETTINGS["sign"] = 1 if index < 3 else -1


def signed(value):
    return value * SETTINGS["sign"]


SIGNED_UFUNC = numpy.frompyfunc(signed, 1, 1)


class Mode(enum.Enum):
    PLAIN = 0.1

    @property
    def rate(self):
        return signed(self.value)


class Scaled(enum.Enum):
    ONE = 1

    def __mul__(self, other):
        return signed(other)


@refused("function", before=flip_the_sign)
def a_key_function(self):
    self.descend(max(0.1, 0.2, key=signed))


@refused("signed", before=flip_the_sign)
def a_ufunc_of_python_code(self):
    self.descend(SIGNED_UFUNC(0.1))


@refused("`rate`", before=flip_the_sign)
def a_property_of_an_enum(self):
    self.descend(Mode.PLAIN.rate)


@refused("Scaled", before=flip_the_sign)
def an_operator_of_an_enum(self):
    self.descend(Scaled.ONE * 0.1)


@replayed(before=at_first(mode=lambda _: Mode.PLAIN))
def a_plain_enum(self):
    self.descend(self.mode.value if self.mode == Mode.PLAIN and self.mode.name == "PLAIN" else 1)


def patch_the_property(optimizer, index):
    if index in (0, 3):
        type(optimizer).rate = property((lambda _: 0.2) if index else (lambda _: 0.1))


@replayed(before=patch_the_property)
def a_property_that_is_replaced(self):
    self.descend(self.rate)


class Options:
    pass


def add_a_class_attribute(optimizer, index):
    if index == 3:
        Options.rate = 0.5
    elif index == 0 and hasattr(Options, "rate"):
        del Options.rate


@replayed(before=add_a_class_attribute)
def a_class_gains_an_attribute(self):
    self.descend(getattr(Options(), "rate", 0.1))


def change_the_function(optimizer, index):
    if index == 0:
        scale = 1.0
        optimizer.rate = lambda base=0.1, *, more=0.0: base * scale + more
    optimizer.rate.__defaults__, optimizer.rate.__kwdefaults__ = (0.1 * index,), {"more": index}
    optimizer.rate.__closure__[0].cell_contents += 1


@replayed(before=change_the_function)
def defaults_and_cells_that_change(self):
    self.descend(self.rate())


def forget_the_function(optimizer, index):
    if index in (0, 3):
        optimizer.hook = None if index else lambda: index


@replayed(before=forget_the_function)
def a_function_that_is_dropped(self):
    self.descend(0.1 if self.hook else 0.2)


# Two ways to one object.

SHARED = "an object that"


@refused(SHARED, before=at_first(options=lambda _: Options(), table=lambda self: vars(self.options)))
def an_object_and_its_dictionary(self):
    self.table["scale"] = self.count = self.count + 1
    self.descend(getattr(self.options, "scale", 0.1))


@replayed(before=at_first(_module=lambda _: globals()))
def a_global_set_through_its_dictionary(self):
    self._module["RATE"] = self.count = self.count + 1
    self.descend(RATE)


RATE = 0


def join_the_tables(optimizer, index):
    if index == 0:
        optimizer.old, optimizer.new = (dict.fromkeys(optimizer.params, 0.1) for _ in range(2))
    if index == 3:
        optimizer.old = optimizer.new


@replayed(before=join_the_tables)
def two_tables_become_one(self):
    for p in self.params:
        self.new[p] += 1
        p.add_(self.old[p])


@refused(SHARED, before=at_first(twin=lambda x: list(x.params), table=lambda x: dict.fromkeys(x.params, 1)))
def two_lists_of_the_same_parameters(self):
    for p in self.params:
        self.table[p] += 1
    for p in self.twin:
        p.add_(self.table[p])


# Closures.


def with_a_closure(optimizer, index):
    def closure():
        optimizer.calls = getattr(optimizer, "calls", 0) + 1
        return torch.tensor(float(index))

    closure.rate = 0.5
    return [closure]


@replayed(before=with_a_closure)
def a_closure_as_usual(self, closure=None):
    if closure is not None and callable(closure) and closure and isinstance(closure, Callable):
        with torch.enable_grad():
            loss = closure()
    self.descend()
    return loss


@refused("closure", before=with_a_closure)
def an_attribute_of_the_closure(self, closure):
    rate = getattr(closure, "rate", 0.1)
    closure()
    self.descend(rate)


@refused("closure", before=with_a_closure)
def a_closure_that_is_kept(self, closure):
    closure()
    self.kept = [closure]


class Counting:
    def __init__(self, optimizer):
        self._optimizer = optimizer

    def __enter__(self):
        pass

    def __exit__(self, *_):
        self._optimizer.count += 1


@refused("`with`", before=lambda *args: at_first(manager=Counting)(*args) or with_a_closure(*args))
def a_closure_inside_a_context_manager(self, closure):
    with self.manager:
        closure()
    self.descend()


@replayed(before=at_first(manager=Counting))
def a_context_manager(self):
    with self.manager, torch.set_grad_enabled(False):
        try:
            self.descend(*[0.1], **{})
        finally:
            self.count += 1


def test_a_closure_between_two_changes_of_the_grad_mode():
    class Switching(Base):
        def step(self, closure):
            torch.set_grad_enabled(False)
            closure()
            self.descend()
            torch.set_grad_enabled(True)

    optimizer = oc.compile(Switching(), backend="cpp")
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for index in range(3):
            set_gradients(optimizer, index)
            optimizer.step(lambda: None)
            assert torch.is_grad_enabled()


@pytest.mark.parametrize("name", CASES)
def test_a_step_is_pythons(name):
    case, accounts = CASES[name], []
    expected = list(history_of(case, optimizer_with(case.step)))
    optimizer = oc.compile(optimizer_with(case.step), backend="cpp")
    for index, (eager, ours) in enumerate(zip(expected, history_of(case, optimizer))):
        for (path, wanted), (_, found) in zip(eager, ours):
            assert agree(found, wanted, 1e-5), f"step {index}, {path}: {found} should be {wanted}"
        tracer = optimizer._stepper.tracer
        accounts.append((tracer.account.route, tracer._replayer.failure.refusal))
    route, refusal = accounts[2]
    if case.refusal is None:
        assert route is Route.REPLAYED, refusal
    else:
        assert route is not Route.REPLAYED
        assert case.refusal in refusal.reason


@contextmanager
def without_collector():
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        gc.enable()


def momentum(self, scale=lambda: 1.0):
    self.count += 1
    for p in self.params:
        state = self.state[p]
        state["m"] = state.get("m", p.grad) + p.grad * scale()
        p.sub_(state["m"], alpha=0.1 / math.sqrt(p.grad.norm().item()))


def momentum_and_a_refusal(self):
    momentum(self)
    self.text = repr(self.count)


@pytest.mark.parametrize(("step", "backend"), [(momentum, "cpp"), (momentum_and_a_refusal, None)])
def test_tracing_keeps_no_tensor_alive(step, backend):
    with without_collector():
        optimizer, old = oc.compile(optimizer_with(step), backend=backend), []
        for index in range(3):
            set_gradients(optimizer, index)
            assert all(ref() is None for ref in old)
            old = [weakref.ref(p.grad) for p in optimizer.params]
            optimizer.step()
        assert (optimizer._stepper.tracer.account.refusal is None) == (step is momentum)
        old += [weakref.ref(x) for x in (optimizer, *(state["m"] for state in optimizer.state.values()))]
        del optimizer
        assert all(ref() is None for ref in old)


@pytest.mark.parametrize("holding", [lambda held: lambda: held, lambda held: frozenset([held])])
def test_a_trace_keeps_nothing_of_the_users_alive(holding):
    def step(self):
        momentum(self, self.scale if callable(self.scale) else lambda: 1.0)

    with without_collector():
        optimizer, tensor = oc.compile(optimizer_with(step), backend="cpp"), torch.tensor(2.0)
        optimizer.scale, old = holding(tensor), weakref.ref(tensor)
        set_gradients(optimizer, 0)
        optimizer.step()
        assert optimizer._stepper.tracer.account.route is Route.REPLAYED
        del optimizer.scale, tensor
        assert old() is None
