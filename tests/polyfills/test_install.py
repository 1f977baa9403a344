"""`install`: stock optimizers under a schedule, the faults that it mends, and what it leaves alone."""

import contextlib
import re
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_map_only

import optim_compile as oc
from optim_compile.polyfills.dynamo_adapter import scalar_maths

OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "Adam": {},
    "AdamW": {},
    "Adamax": {},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"momentum": 0.9},
    "Adagrad": {},
    "Adadelta": {},
    "ASGD": {},
    "Rprop": {},
}
SCHEDULERS = {
    "cosine": lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12),
    # This one changes the momentum or the first beta as well.
    "one-cycle": lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=13),
}


@pytest.fixture(autouse=True)
def uninstalled_afterwards(graphs):
    yield
    oc.uninstall()


def clones(tree):
    return tree_map_only(torch.Tensor, torch.clone, tree)


def train(name, foreach, scheduler, wrap, dtype=torch.float32):
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in ((5, 3), (7,))]
    optimizer = getattr(torch.optim, name)(params, lr=0.05, foreach=foreach, **OPTIMIZERS[name])
    schedule, step = SCHEDULERS[scheduler](optimizer), wrap(optimizer.step)
    for _ in range(12):
        for param in params:
            param.grad = torch.randn_like(param)
        step()
        schedule.step()
    return params


def schedule_cases():
    for name in OPTIMIZERS:
        # Dynamo and AOTAutograd decide how many graphs there are, so a few of these are enough for Inductor.
        if name in ("SGD", "AdamW", "RAdam"):
            yield pytest.param(name, True, "cosine", "inductor")
        else:
            yield pytest.param(name, True, "cosine", "aot_eager")
            yield pytest.param(name, True, "cosine", "inductor", marks=pytest.mark.slow)
        yield pytest.param(
            name, False, "cosine", "inductor", marks=() if name == "AdamW" else pytest.mark.slow
        )
    for name in ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop"):
        for foreach in (True, False):
            yield pytest.param(name, foreach, "one-cycle", "inductor", marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "foreach", "scheduler", "backend"), list(schedule_cases()))
def test_a_stock_optimizer_settles_under_a_schedule(
    name, foreach, scheduler, backend, graphs, record_property
):
    expected = train(name, foreach, scheduler, lambda step: step)
    with oc.install():
        actual = train(name, foreach, scheduler, torch.compile(backend=backend))
    record_property("graphs", graphs())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert 1 <= graphs() <= 3


def test_complex_parameters(graphs):
    expected = train("SGD", True, "cosine", lambda step: step, torch.complex64)
    with oc.install():
        torch.testing.assert_close(train("SGD", True, "cosine", torch.compile, torch.complex64), expected)
    assert 1 <= graphs() <= 3


def assert_compiles_to_eager(run, *args):
    want, got = clones(args), clones(args)
    with oc.install():
        torch.testing.assert_close((torch.compile(run, fullgraph=True)(*got), got), (run(*want), want))


def test_complex_tensors_in_any_in_place_op():
    def run(lists, ys):
        torch._foreach_add_(lists[0], ys, alpha=0.5)
        torch._foreach_mul_(lists[1], 2j)
        torch._foreach_div_(lists[2], ys)
        torch._foreach_addcmul_(lists[3], ys, ys, value=0.5)
        torch._foreach_copy_(lists[4], ys)

    *lists, ys = ([torch.randn(3, dtype=torch.complex64), torch.randn(2) * 1j] for _ in range(6))
    assert_compiles_to_eager(run, lists, ys)


def test_a_keyword_of_a_foreach_op_is_not_dropped():
    def run(xs, ys):
        torch._foreach_sub_(xs, ys, alpha=0.25)
        return torch._foreach_sub(xs, ys, alpha=3), torch._foreach_add(xs, ys, alpha=-2)

    assert_compiles_to_eager(run, [torch.randn(3), torch.randn(2)], [torch.randn(3), torch.randn(2)])


REARRANGEMENTS = {
    "flip": lambda xs: [x.flip(0) for x in xs],
    "transpose": lambda xs: [x.t() * 2 for x in xs],
    "roll": lambda xs: [x.roll(1, 1) for x in xs],
    "first-row": lambda xs: [x[:1].clone() for x in xs],
    "other-tensor": lambda xs: [x * 2 for x in xs[::-1]],
}


@pytest.mark.parametrize(
    "name", ["flip", *(pytest.param(name, marks=pytest.mark.slow) for name in list(REARRANGEMENTS)[1:])]
)
def test_an_operand_made_from_its_target_keeps_the_old_values(name):
    rearranged = REARRANGEMENTS[name]

    def run(lists, s):
        a, b, c, d, e, f, g, h = lists
        torch._foreach_add_(a, rearranged(a))
        torch._foreach_mul_(b, rearranged(b))
        torch._foreach_div_(c, rearranged(c))
        torch._foreach_addcmul_(d, rearranged(d), rearranged(d))
        torch._foreach_addcdiv_(e, rearranged(e), rearranged(e), [0.5, 2.0])
        torch._foreach_copy_(f, rearranged(f))
        torch._foreach_lerp_(g, rearranged(g), [x / 4 for x in rearranged(g)])
        torch._foreach_sub_(h, rearranged(h), alpha=s)

    assert_compiles_to_eager(
        run, [[torch.rand(5, 5) + 1 for _ in range(2)] for _ in range(8)], torch.tensor(0.5)
    )


def test_a_row_sees_what_an_earlier_row_wrote():
    def run(a, b, c, s):
        torch._foreach_add_([a, b], [b, a])
        torch._foreach_sub_([a, b], [b, a], alpha=s)
        torch._foreach_exp_([c, c])

    assert_compiles_to_eager(run, torch.randn(4), torch.randn(4), torch.rand(4), torch.tensor(0.5))


def decays_and_steps(x, s):
    return x.clone().mul_(1 - s * 0.1).add_(x, alpha=-s)


def uses_an_op_with_no_polyfill(x, s):
    return torch.rsub(x * s, x, alpha=s)


def fills_a_tensor(x, s):
    return x * s + torch.full((4,), s)


@pytest.mark.parametrize("run", [decays_and_steps, uses_an_op_with_no_polyfill, fills_a_tensor])
def test_a_float_used_twice_never_goes_stale(run, graphs):
    x = torch.linspace(-1, 1, 4)
    with oc.install():
        compiled = torch.compile(run, fullgraph=True)
        for s in (0.1, 0.3, 0.7, 0.9):
            torch.testing.assert_close(compiled(x, s), run(x, s))
    assert graphs() >= 2


def test_a_float_never_goes_stale_in_the_backward_pass(graphs):
    run, x = uses_an_op_with_no_polyfill, torch.linspace(-1, 1, 4).requires_grad_()
    with oc.install():
        compiled = torch.compile(run, fullgraph=True)
        for s in (0.1, 0.3, 0.7):
            actual, expected = (torch.autograd.grad(f(x, s).sum(), x) for f in (compiled, run))
            torch.testing.assert_close(actual, expected)
    assert graphs() >= 2


def test_a_schedule_is_still_served_from_a_warm_cache():
    with oc.install():
        for _ in range(2):
            torch.compiler.reset()
            counters.clear()
            compiled = torch.compile(decays_and_steps, fullgraph=True)
            for s in (0.2, 0.4, 0.6):
                torch.testing.assert_close(compiled(torch.ones(3), s), decays_and_steps(torch.ones(3), s))
    assert counters["aot_autograd"]["autograd_cache_hit"] == 2


def generated_code(run, *args, **options):
    torch.compiler.reset()
    counters.clear()
    _, (code,) = run_and_get_code(torch.compile(run, fullgraph=True, **options), *args)
    return code


def falls_back(**options):
    code = generated_code(lambda xs: torch._foreach_cosh(xs), [torch.ones(3)], **options)
    return "= torch.ops.aten._foreach_cosh" in code


def test_a_warm_cache_keeps_the_two_states_apart():
    for is_warm in (False, True):
        for context, expected in ((contextlib.nullcontext, True), (oc.install, False)):
            with context():
                assert falls_back() == expected
            assert bool(counters["inductor"]["fxgraph_cache_hit"]) == is_warm


def test_other_code_compiles_as_before():
    def run(x, weight):
        return (x @ weight).relu().add(x, alpha=2).clamp(max=3.0) ** 2

    def code():
        text = generated_code(run, torch.ones(4, 4), torch.ones(4, 4))
        assert counters["inductor"]["fxgraph_cache_miss"] == 1
        return re.sub(r"# AOT ID.*", "", text)

    before = code()
    with oc.install():
        assert code() == before


def test_a_users_own_pass_still_runs():
    seen = []

    class Pass(CustomGraphPass):
        def __call__(self, graph):
            seen.extend(node.target for node in graph.nodes)

        def uuid(self):
            return "records the ops"

    with oc.install():
        assert not falls_back(options={"post_grad_custom_post_pass": Pass()})
    assert torch.ops.aten._foreach_cosh.default in seen


def torch_state():
    """Every attribute of the compiler's modules and of their classes, and the tables that Dynamo consults."""
    prefixes = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch.fx", "torch.utils._sympy")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(prefixes)]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    tables = [
        torch._dynamo.variables.TorchInGraphFunctionVariable._get_handlers(),
        torch._dynamo.trace_rules.get_torch_obj_rule_map(),
        torch._inductor.lowering.lowerings,
        torch._subclasses.fake_impls.op_implementations_dict,
    ]
    owners = [(id(owner), vars(owner)) for owner in (*modules, *classes)] + list(enumerate(tables))
    return {(owner, key): value for owner, table in owners for key, value in table.items()}


def changes_since(before):
    now, missing = torch_state(), object()
    return [
        key for key in before.keys() | now.keys() if before.get(key, missing) is not now.get(key, missing)
    ]


@pytest.fixture
def pristine():
    oc.install(), oc.uninstall(), torch_state()  # the first call imports modules
    return torch_state()


def test_uninstall_restores_torch_after_any_number_of_installs(pristine):
    oc.install()
    assert changes_since(pristine)
    once = torch_state()
    oc.install()
    assert changes_since(once) == []
    for _ in range(2):
        oc.uninstall()
        assert changes_since(pristine) == []


def test_a_with_block_undoes_only_its_own_install(pristine):
    with pytest.raises(KeyError), oc.install():
        installed = torch_state()
        with oc.install():
            pass
        assert changes_since(installed) == []
        raise KeyError
    assert changes_since(pristine) == []


def test_scalar_maths_and_install_may_end_in_either_order(pristine):
    with scalar_maths():
        alone = torch_state()
        oc.install()
        oc.uninstall()
        assert changes_since(alone) == []
        oc.install()
        installed = torch_state()
    assert changes_since(installed) == []
    oc.uninstall()
    assert changes_since(pristine) == []


def test_a_function_keeps_working_after_uninstall(graphs):
    compiled = torch.compile(lambda xs, s: torch._foreach_sub(xs, s), fullgraph=True, backend="aot_eager")
    with oc.install():
        compiled([torch.ones(2)], torch.tensor(0.5))
    assert compiled([torch.ones(2)], torch.tensor(3.0))[0].tolist() == [-2, -2]
    assert graphs() == 1


def test_naming_install_imports_no_compiler():
    code = "import sys; from optim_compile import install; print('torch._inductor' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.usefixtures("graphs")
def test_a_backward_pass_is_compiled_before_the_installation_ends():
    x, counters = torch.ones(3, requires_grad=True), torch._dynamo.utils.counters["inductor"]
    with oc.install():
        loss = torch.compile(lambda x: (x * x * 1.375).sum())(x)
    compiled = counters["fxgraph_cache_miss"]
    loss.backward()
    assert (compiled, counters["fxgraph_cache_miss"], x.grad.tolist()) == (2, 2, [2.75] * 3)
