"""Each torch call that a kernel can take over gives eager's result, when it is replayed and when deferred."""

import math
import random
import re
import warnings
from dataclasses import replace

import pytest
import torch
from support import count_kernels
from torch.nn import Parameter

import optim_compile as oc
from optim_compile.lowerings.triton import ops as triton_ops
from optim_compile.recording.account import Route
from optim_compile.recording.fusion import elementwise, planning, reducing, running
from optim_compile.recording.fusion.body import lowering_obstacle
from optim_compile.recording.fusion.effects import effect_of
from optim_compile.recording.fusion.forms import Reader, form_of
from optim_compile.recording.fusion.layout import Layout
from optim_compile.recording.fusion.tape import Cell, Tape
from optim_compile.runtime.kernels import load_kernel
from optim_compile.runtime.pointer_table import PointerTable

F64, F32, BF16, F16 = torch.float64, torch.float32, torch.bfloat16, torch.float16
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 0.5]
every_route = pytest.mark.parametrize("route", [Route.REPLAYED, Route.DEFERRED], ids=lambda x: x.value)

# In these expressions, `a` is like the parameter, `b` and `c` may have another dtype, and `m` is a mask.
# `s` is 0-d, `v` has one element, `n` is a 0-d integer, and `own()` is a copy of `a` that may be changed.
UNARY = "neg negative abs absolute sqrt rsqrt reciprocal square relu sign sgn floor ceil trunc nan_to_num"
CURVES = "exp expm1 log log1p log2 sin cos tanh erf sigmoid"
BINARY = "add sub subtract mul multiply div divide true_divide pow"
PAIRWISE = "maximum minimum max min atan2 arctan2 clamp_min clamp_max logical_and logical_or logical_xor"


def spelled(names, *templates):
    return [template.format(name) for name in names.split() for template in templates]


def listed(text):
    return [item.strip() for line in text.strip().splitlines() for item in line.split(";")]


ELEMENTWISE = {
    "unary": spelled(UNARY, "a.{}()", "torch.{}(input=a)", "own().{}_()"),
    "curves": spelled(CURVES, "a.{}()", "torch.{}(a)", "own().{}_()"),
    "binary": spelled(BINARY, "a.{}(b)", "torch.{}(a, 0.3)", "own().{}_(b)", "own().{}_(s)"),
    "out": spelled("add sub mul div", "torch.{}(a, a, out=b.clone())", "torch.{}(b, c, out=own())")
    + spelled("add mul", "torch.{}(a, 0.3, out=b.clone())", "torch.{}(other=a, input=b)")
    + listed(
        "torch.sqrt(a, out=b.clone()); torch.gt(a, b, out=own()); torch.addcmul(a, a, a, out=b.clone())"
    ),
    "pairwise": spelled(PAIRWISE, "a.{}(b)", "torch.{}(a, s)")
    + listed("a.copysign(b.nan_to_num()); own().copysign_(-0.3); torch.copysign(a, s)"),
    "comparisons": spelled("eq ne lt le gt ge", "a.{}(b)", "torch.{}(a, 0.3)", "own().{}_(b)", "a.{}(s)")
    + spelled("isnan isinf isfinite logical_not", "a.{}()", "torch.{}(a)"),
    "operators": spelled("+ - * / ** < ==", "a {} b", "0.3 {} a", "a {} 301", "s {} a", "v {} a", "a {} n"),
    "scales": listed("""
        a.add(b, alpha=0.3); own().sub_(b, alpha=0.3); a.add(0.7, alpha=0.3); a.add(b, alpha=s); a.add(0.3, b)
        own().sub_(2, b); a.add(s, alpha=0.3); torch.subtract(a, b, alpha=3); torch.rsub(a, b)
        torch.rsub(a, 0.3); a.addcmul(b, c); own().addcmul_(b, c, value=0.3); own().addcmul_(0.3, b, c)
        a.addcmul(b, s, value=s); a.addcdiv(b, c); own().addcdiv_(b, c, value=-0.3)
        torch.addcdiv(a, tensor2=b, tensor1=c, value=2); a.lerp(a * a, 0.3); own().lerp_(-a, 0.8)
        torch.lerp(a, weight=0.3, end=a.abs()); a.lerp(-a, a.abs()); a.div(b, rounding_mode=None); a.div(0)
        a.lerp(-a, s); s.add(a, alpha=0.3); s.addcmul(a, a)
    """),
    "powers": spelled("2 0.5 3 -0.5 -1 -2 1 4 0 1.5 2.0 -3", "a ** {}", "a.pow(exponent={})")
    + listed("torch.pow(2, a); torch.pow(self=2, exponent=a); own().pow_(2); 0.9 ** n * a; 0.9 ** s * a"),
    "bounds": listed("""
        a.clamp(-0.3, 0.7); a.clamp(min=0.3); own().clamp_(max=0.3); a.clip(None, 0.3); a.clamp(0.7, -0.3)
        a.clamp(b, c); a.clamp(min=s); a.clamp(-s, 0.9); a.clamp_min(0); own().clamp_max_(0.3); a.clamp(min=v)
        a.clamp(min=math.nan); a.clamp(max=math.inf); a.nan_to_num(0.3, 2.0); a.nan_to_num(neginf=-0.3)
        a.nan_to_num(-0.0); a.nan_to_num(0.0); torch.max(a, other=b)
    """),
    "masks": listed("""
        torch.where(m, a, b); torch.where(m, a, 0.3); torch.where(m, 0.3, a); torch.where(m, 0.3, 1) * a
        a.where(m, b); torch.where(m, s, a); a.masked_fill(m, 0.3); own().masked_fill_(m, s); m * a; a * m
        m * 0.3; a.masked_fill(value=2, mask=m); a.add(m, alpha=0.3); m & (a < b); m | (a < b); m ^ (a < b)
        ~m; m / 3; m + (a < b); m * (a < b); m == (a < b); m > 0.5; m == 1; m.bitwise_not()
        m.clone().logical_not_(); m.clone().bitwise_and_(a < b); m.bitwise_or(a < b); m.bitwise_xor(True)
        m & True; m.to(a.dtype); m * s; torch.where(s > 0, a, b); m.clone().fill_(1); m.maximum(a < b)
        m < (a < b); a.addcmul(m, b); 1.0 - m * a; m.clone().mul_(a < b); m.clamp(max=0.5); m.sqrt(); m.sign()
        m.isnan(); a.bool(); m.add(a < b, alpha=0)
    """),
    "copies": listed("""
        a.clone(); a.float() * 3; a.double() * 3; a.half() * 3; a.bfloat16() * 3; a.to(b) * 3
        a.type_as(b) * 3; a.type(torch.float64); a.to(dtype=torch.float16, copy=True); own().copy_(b)
        own().copy_(s); own().zero_(); own().copy_(0.3); own().copy_(m); own().fill_(0.3)
        own().fill_(value=s); torch.fill(a, 0.3); own().fill_(n); a + torch.zeros_like(b)
        a + torch.ones_like(a); a * torch.full_like(a, 0.3); torch.empty_like(a).copy_(b)
        a * torch.full_like(a, fill_value=s, dtype=torch.float64); a + torch.zeros(a.shape)
        a + a.new_ones(a.shape); a * torch.tensor(0.3); a * torch.as_tensor(0.3, dtype=torch.float64)
        a * a.new_tensor(0.3); a + a.new_zeros(()); a * torch.scalar_tensor(0.3); a * torch.full((), 0.3)
        a * a.new_full(a.shape, 0.3); a * torch.ones(1); a.contiguous() * 3; a * torch.tensor(3)
    """),
    "lists": spelled(
        "add sub mul div pow maximum clamp_max", "each('{}', [a], 0.3)", "each('{}_', [own()], [b])"
    )
    + spelled(
        "add mul div", "each('{}_', [own()], 0.3)", "each('{}_', [own()], [0.3])", "each('{}_', [own()], s)"
    )
    + spelled("sqrt neg abs sign reciprocal zero", "each('{}_', [own()])")
    + listed("""
        each('addcmul_', [own()], [b], [c], 0.3); each('addcdiv', [a], [b], [c], [0.3]); each('pow', 0.3, [a])
        each('add_', [own()], [b], alpha=0.3); each('lerp_', [own()], [-a], 0.3); each('copy_', [own()], [b])
        each('mul', [a], s); each('mul', [a], [0.3]); each('mul_', [own()], [s])
        each('add', [a], s, alpha=0.3)
    """),
}
REDUCTIONS = {
    "whole": spelled("sum mean amax amin max min var std norm", "a.{}()", "a / torch.{}(b)")
    + listed("""
        a.norm(1); a.norm(p=math.inf); a.norm(3); a.norm('fro'); torch.linalg.norm(a); a.var(False); m.max()
        torch.linalg.vector_norm(a, ord=0.5); a.std(correction=0); a.sum(dtype=torch.float64); a.mean((0, -1))
        m.sum(dtype=torch.float32); m.float().mean(); torch.ones_like(a).sum(); m.amin(); own().fill_(s).sum()
        each('norm', [a]); each('norm', [a], 1, torch.float64); each('max', [a])
        a.half().sum(dtype=torch.bfloat16)
    """),
    "axes": spelled(
        "sum mean amax amin var std", "a - b.{}(-1, keepdim=True)", "a - b.{}(dim=-2, keepdim=True)"
    )
    + listed("""
        a.sum(-1); a.mean(dim=-2); a.norm(dim=-1, keepdim=True); a * a.norm(2, (-2, -1), True); a.sum(0)
        a.mean(-1, True).mean(-2, True) * a; a.mean(-1, True) * b.mean(-2, True); a.mean(-1, True).sum() * a
        a.mean(-2, True).sum(-2, True) * a; a.mean(-1, True).var(-2, False, True) * a; a.sum((-2, -1), True)
        torch.ones_like(a).sum(-1, True) * a; torch.linalg.vector_norm(a, 1, -1, True); a * b[..., :1]
    """),
}


@pytest.fixture(autouse=True)
def obstacles(monkeypatch):
    """Torch takes over an op that cannot be lowered, so its result alone would not show that."""
    reasons = []

    def noted(body, backend):
        reason = lowering_obstacle(body, backend)
        if reason:
            reasons.append(f"{body.instructions[-2]}: {reason}")
        return reason

    monkeypatch.setattr(planning, "lowering_obstacle", noted)
    yield reasons
    assert not reasons, "\n".join(reasons)


def laid_out(values, layout):
    if layout == "transposed" and values.dim() > 1:
        return values.mT.contiguous().mT
    if layout == "channels_last" and values.dim() == 4:
        return torch.empty_like(values, memory_format=torch.channels_last).copy_(values)
    return values


class Stepped(torch.optim.Optimizer):
    def __init__(self, params, update, route):
        super().__init__(params, {})
        self.update, self.is_deferred = update, route is Route.DEFERRED

    @torch.no_grad()
    def step(self):
        if self.is_deferred:
            random.random()
        for param in self.param_groups[0]["params"]:
            self.update(param, self.state[param])


def prepared(update, route, shapes, dtypes=(F32, F32), layout=None, is_special=False):
    generator = torch.Generator().manual_seed(0)

    def drawn(shape, dtype, run):
        values = torch.randn(shape, generator=generator)
        if is_special:  # Each special value meets each other one.
            pattern = torch.tensor(SPECIAL).repeat_interleave(run).repeat(8 // run)
            values.view(-1)[:64] = pattern[: values.numel()]
        return laid_out(values.to(dtype), layout)

    optimizer = Stepped([Parameter(drawn(shape, dtypes[0], 1)) for shape in shapes], update, route)
    for param in optimizer.param_groups[0]["params"]:
        param.grad = drawn(param.shape, dtypes[0], 2)
        optimizer.state[param].update(
            b=drawn(param.shape, dtypes[1], 8),
            c=drawn(param.shape, dtypes[1], 4),
            s=torch.tensor(0.3, dtype=dtypes[1]),
            v=torch.tensor([0.7], dtype=dtypes[1]),
            n=torch.tensor(301),
        )
    return optimizer


def difference(ours, eager, is_exact):
    """Says how two tensors differ. Half precision must agree in every bit if `is_exact`."""
    if Layout.of(ours) != Layout.of(eager):
        return f"{Layout.of(ours)} is not {Layout.of(eager)}"
    tolerance = 3e-5 if eager.dtype.itemsize > 2 else 0 if is_exact else 2 * torch.finfo(eager.dtype).eps
    agrees = torch.isclose(ours.double(), eager.double(), tolerance, tolerance / 10, equal_nan=True)
    return None if agrees.all() else f"{ours[~agrees][:3].tolist()} is not {eager[~agrees][:3].tolist()}"


def compare(update, route, shapes=((8, 16),), backend="cpp", is_exact=True, steps=2, **options):
    """Returns the compiled optimizer and the number of its launches."""
    ours, eager = (prepared(update, route, shapes, **options) for _ in range(2))
    oc.compile(ours, backend=backend)
    for _ in range(steps):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This overload|.*degrees of freedom")
            eager.step()
            with count_kernels() as launches:
                ours.step()
        account = ours._stepper.tracer.account
        assert account.route is route, str(account.refusal)
        wrong = []
        for (param, state), (eager_param, eager_state) in zip(ours.state.items(), eager.state.items()):
            actual, expected = (
                {"p": p, "grad": p.grad, **x} for p, x in ((param, state), (eager_param, eager_state))
            )
            assert actual.keys() == expected.keys()
            for key in ("p", "b", "c", "s"):
                assert bool(actual[key]._version) == bool(expected[key]._version), key
            found = (
                (key, difference(actual[key].detach(), x.detach(), is_exact)) for key, x in expected.items()
            )
            wrong += [f"{key}: {text}" for key, text in found if text]
        assert not wrong, "\n".join(wrong)
    return ours, launches.kernels


def update_from(expressions):
    """It stores each result under its expression, and a mask as numbers so that a kernel can compute it."""
    lines = ["def update(p, state):", "s, v, n = state['s'], state['v'], state['n']"]
    for at, expression in enumerate(expressions):
        if at % 12 == 0:  # Deferred ops share a kernel only if they follow from one another.
            lines += ["a = p.clone(); m = a > p.grad"]
            lines += [
                f"{x} = torch.empty_like(a, dtype=state['{x}'].dtype).copy_(state['{x}'])" for x in "bc"
            ]
        call = expression.replace("own()", "a.clone()")
        if call.startswith("each("):
            call = "torch._foreach_" + call.removeprefix("each('").replace("', ", "(", 1) + "[0]"
        lines += [f"x = {call}", f"state[{expression!r}] = x.float() if x.dtype == torch.bool else x"]
    namespace = {"__name__": __name__, "torch": torch, "math": math}
    exec("\n    ".join(lines), namespace)
    return namespace["update"]


def accepted_by_torch(expressions, shapes, **options):
    def is_accepted(expression):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                prepared(update_from([expression]), Route.REPLAYED, shapes, **options).step()
        except (RuntimeError, IndexError, TypeError):
            return False
        return True

    return list(filter(is_accepted, expressions))


def compare_expressions(expressions, route, shapes=((8, 16),), backend="cpp", is_exact=True, **options):
    update = update_from(accepted_by_torch(expressions, shapes, **options))
    return compare(update, route, shapes, backend, is_exact, steps=1, **options)


def name_of(value):
    return "-".join(str(x).removeprefix("torch.") for x in value) if isinstance(value, tuple) else None


DTYPES = [(F32, F32), (BF16, BF16), (F16, F32), (F32, F64), (BF16, F32), (F64, F16), (F16, F16)]


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("dtypes", DTYPES, ids=name_of)
@pytest.mark.parametrize("family", ELEMENTWISE)
def test_every_elementwise_spelling(family, dtypes, route):
    assert compare_expressions(ELEMENTWISE[family], route, dtypes=dtypes, is_special=True)[1]


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("dtypes", DTYPES[:4], ids=name_of)
@pytest.mark.parametrize("family", REDUCTIONS)
def test_every_reduction(family, dtypes, route):
    assert compare_expressions(
        REDUCTIONS[family], route, [(2, 8, 16), (5, 3)], is_exact=False, dtypes=dtypes
    )[1]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (1,)], ids=["0-d", "1-d"])
@pytest.mark.parametrize("family", ["operators", "scales", "masks", "copies"])
def test_every_spelling_on_a_single_value(family, shape):
    options = {"is_exact": False, "dtypes": (BF16, F32)}  # Torch's loop for a few elements rounds more often.
    # Such a kernel takes `s` for an element, so torch keeps the ops that take it for a number.
    expressions = [x for x in ELEMENTWISE[family] if not re.search(r"(alpha|value)=s|fill_\(m, s", x)]
    assert compare_expressions(expressions, Route.REPLAYED, [shape], **options)[1]


@pytest.mark.slow
@pytest.mark.parametrize("family", ELEMENTWISE | REDUCTIONS)
def test_every_spelling_in_triton(family):
    expressions = (ELEMENTWISE | REDUCTIONS)[family][::2]
    assert compare_expressions(expressions, Route.REPLAYED, backend="triton", is_special=True)[1]


def test_the_expressions_name_every_op():
    words = set(re.findall(r"[a-z0-9_]*[a-z0-9]", str([ELEMENTWISE, REDUCTIONS])))
    operators = {"and", "or", "xor", "invert", "iand", "ior", "ixor", "ipow", "rpow", "rdiv", "truediv"}
    assert (elementwise.NAMES | reducing.NAMES) - words <= operators | {"linalg_norm", "linalg_vector_norm"}


# Each of these needs care of its own.
DELICATE = listed("""
    torch.add(a, a, out=b.clone()); torch.mul(a, 0.3, out=b.clone()); a ** 3; a ** -2; a ** -0.5; a * n; n / a
    a.pow(exponent=0.5); torch.pow(self=2, exponent=a); a.add(a, alpha=a.max().sign()); a > n; m == 1; a * s
    each('mul_', [own()], 0.3); each('norm', [a], 1, torch.float64); m.sum(dtype=torch.float32); a.add(0.3, b)
""")


@every_route
@pytest.mark.parametrize("dtypes", [(F32, F64), (BF16, F32)], ids=name_of)
@pytest.mark.one_in(2)
def test_delicate_spellings(route, dtypes):
    assert compare_expressions(DELICATE, route, dtypes=dtypes, is_special=True)[1]


def factored(p, state):
    squares = p.grad * p.grad + 0.1
    if p.dim() > 1 and p.numel():
        squares = squares.mean(-1, keepdim=True) * squares.mean(-2, keepdim=True)
    state["b"].lerp_(p.grad, 0.1)
    state["c"] = state["b"] / squares.sqrt()
    state["s"].add_(1)
    state["n"].add_(1)
    p.sub_(state["c"] * state["v"][0] / (p.norm() + state["s"]), alpha=0.1).mul_(1 - 0.5 ** state["n"])
    state["copy"], state["double"] = p.clone(), p * 2


ODD_SHAPES = [(), (1,), (1, 1), (0,), (3, 0), (5,), (4, 1), (1, 4), (2, 1, 3), (2, 3, 4, 5), (70, 70, 1, 1)]


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("layout", [None, "transposed", "channels_last"])
def test_odd_shapes_and_layouts(route, layout):
    assert compare(factored, route, ODD_SHAPES, layout=layout)[1]


@every_route
def test_results_have_eagers_strides_along_dimensions_of_size_one(route):
    def update(p, state):
        state["copy"], state["double"] = p.clone(), p * 2

    assert compare(update, route, [(70, 70, 1, 1), (2, 3, 4, 5)], layout="channels_last")[1]


@every_route
def test_writes_through_views_keep_their_order(route):
    def update(p, state):
        b, flat, row = state["b"], state["b"].view(-1), state["b"][0]
        before = b * 2
        flat.mul_(2)
        state["between"] = b * 2
        row.mul_(2)
        state["row"], made = row * 2, p * 2
        turned = made.mT
        made.mul_(2)
        state["turned"], state["before"] = turned * 2, before
        made[1].mul_(2)
        p.copy_(made)

    assert compare(update, route)[1]


@every_route
def test_temporaries_cross_stages_in_several_waves(route, monkeypatch):
    def update(p, state):
        state["kept"] = (p * 2).flip(0) * 2
        p.copy_(state["kept"].cumsum(0))

    monkeypatch.setitem(running._WAVE_ELEMENTS, "cpu", 50)
    assert compare(update, route, [(4, 5)] * 5 + [(60,), (3,), (3,)])[1]


@every_route
def test_torch_takes_the_rows_that_a_launch_rejects(route, monkeypatch):
    def update(p, state):
        state["kept"] = p.mul_(2) * 2

    def bind_all_but_one(table, sources):
        sources[0][1] = None
        return bind(table, sources) | {1: "it does not fit"}

    bind = PointerTable.bind
    monkeypatch.setattr(PointerTable, "bind", bind_all_but_one)
    assert compare(update, route, [(4, 5)] * 3)[1] == 1


@every_route
def test_an_op_that_a_back_end_lacks_costs_only_its_own_place(route, obstacles, monkeypatch):
    def update(p, state):
        p.sub_(torch.tanh(state["b"].mul_(0.5)) * 2)

    monkeypatch.delitem(triton_ops._FLOAT32_OPS, "tanh")
    # The cache would keep the missing op from this test, or pass it on to later ones.
    monkeypatch.setitem(globals(), "lowering_obstacle", lowering_obstacle.__wrapped__)
    ours, launches = compare(update, route, backend="triton", steps=1)
    assert launches == 2
    assert all("tanh" in cause.reason for cause in ours._stepper.tracer.account.torch_ops)
    assert obstacles and all(reason.endswith("the Triton back end has no `tanh`") for reason in obstacles)
    obstacles.clear()


@every_route
@pytest.mark.parametrize(
    "fail",
    [
        lambda n: n.div(0, rounding_mode="floor"),
        lambda n: n.pow(-3),
        lambda n: n.to(torch.int8).fill_(300),
        lambda n: n.half().clamp_(max=1e6),
    ],
)
def test_an_error_from_a_number_comes_where_eager_raises_it(route, fail):
    def update(p, state):
        p.mul_(2)
        state["failed"] = fail(state["n"])

    ours, eager = (prepared(update, route, [(4, 5)] * 2) for _ in range(2))
    for optimizer in (oc.compile(ours, backend="cpp"), eager):
        with pytest.raises(RuntimeError):
            optimizer.step()
    torch.testing.assert_close(*(x.param_groups[0]["params"] for x in (ours, eager)))


def test_a_result_is_made_on_its_own_device_and_not_on_the_parameters():
    tape = Tape()
    tape.model, result = (tape.new_cell(Layout((3,), (1,), F32, torch.device(x))) for x in ("meta", "cpu"))
    batch = running.Batch([[torch.empty(5, device="meta")], None], [()], [0])
    assert Layout.of(running._allocate(result, batch)[0]) == Layout.of(torch.empty(5))


def test_a_counter_on_the_cpu_leaves_cuda_tensors_in_one_kernel(monkeypatch):
    """No card is needed: each effect is found on the CPU, and its tensors of several elements are moved."""
    tape, ops, card = Tape(), [], torch.device("cuda", 0)

    def moved(layout):
        return layout._replace(device=card if layout.shape else layout.device)

    def call(function, *args):
        reader = Reader(lambda x: x.layout._replace(device=torch.device("cpu")) if type(x) is Cell else None)
        form, cells, numbers = form_of(function, args, {}, reader)
        effect = effect_of(form)
        results = tuple(x._replace(layout=moved(x.layout)) for x in effect.results)
        effect = replace(effect, form=form._replace(layouts=tuple(map(moved, form.layouts))), results=results)
        ops.append(tape.op(effect, cells, [len(ops)] * len(numbers)))
        assert effect.is_fusable
        return ops[-1].results[0]

    p, m, step = (tape.new_cell(moved(Layout.of(torch.zeros(shape)))) for shape in ((4, 5), (4, 5), ()))
    call(torch.Tensor.mul_, m, 0.9)
    call(torch.Tensor.add_, step, 1)
    correction = call(torch.rsub, call(torch.pow, 0.9, step), 1)
    call(torch.Tensor.sub_, p, call(torch.div, m, correction))
    cpu = torch.device("cpu")
    monkeypatch.setattr(planning, "load_kernel", lambda body, name, device: load_kernel(body, name, cpu))
    counting, updating = planning.Plan(tape, ops, (), None).stages
    assert counting.ops == [ops[1]] and isinstance(counting, planning.TorchStage)
    assert updating.key.signature.device == card and updating.borrowed == [step]
