"""The checks before a launch. Those in C++ are held to those in Python, and both to torch."""

import random
from array import array

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import Parameter

from optim_compile.runtime.checks import OverlapCheck, checks
from optim_compile.runtime.eligibility import Column, Extent, Order, Signature, obstacle
from optim_compile.runtime.pointer_table import PointerTable


class Tagged(Parameter):
    pass


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(max(tensor.nbytes - 1, 0))
    return tensor


def inference(tensor):
    with torch.inference_mode():
        return tensor.clone()


def reordered(tensor, rng):
    order = rng.sample(range(tensor.dim()), tensor.dim())
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype)


CHANGES = [
    *(freed, inference, Parameter, Tagged, torch._neg_view, torch.conj, lambda x: x.to(torch.complex128)),
    *(torch.Tensor.flatten, torch.Tensor.contiguous, torch.Tensor.to_sparse),
    lambda x: x.real.double(),
    lambda x: x.to("meta"),
    lambda x: x[None],
    lambda x: x.new_zeros(()).expand(x.shape),
    lambda x: torch.stack([x, x], -1)[..., 0],
    lambda x: torch.cat([x.flatten()] * 2)[x.numel() :].view(x.shape),
    lambda x: x.to(torch.complex64),
    lambda x: 3.0,
]


def random_row(signature, rng):
    shape = [rng.choice([0, 1, 1, 2, 2, 3, 3, 3]) for _ in range(rng.choice([0, 1, 2, 2, 4, 4, 7]))]
    lead = torch.zeros(shape, dtype=rng.choice([torch.float32] * 5 + [torch.complex64]))
    if len(shape) == 4 and rng.random() < 0.5:
        lead = lead.to(memory_format=torch.channels_last)
    elif rng.random() < 0.3:
        lead = reordered(lead, rng)
    shapes = {
        Extent.COUNTER: (),
        Extent.ROWS: (*shape[:-1], 1),
        Extent.COLUMNS: (*shape[:-2], 1, *shape[-1:]),
    }
    row = [
        torch.zeros(shapes[c.extent]) if c.extent in shapes else torch.zeros_like(lead)
        for c in signature.columns
    ]
    if rng.random() < 0.6:
        at = rng.randrange(len(row))
        row[at] = rng.choice([*CHANGES, lambda x: reordered(x, rng)])(row[at])
    return row


@pytest.mark.parametrize(
    ("order", "more"),
    [
        (Order.DENSE, [Extent.COUNTER, Extent.ELEMENTS]),
        (Order.CONTIGUOUS, []),
        (Order.MATRICES, [Extent.ROWS, Extent.COLUMNS]),
        (Order.CHANNELS_LAST, [Extent.ROWS]),
    ],
)
def test_a_table_takes_exactly_the_rows_without_an_obstacle(order, more, either_checks):
    extents = [Extent.ELEMENTS, Extent.ELEMENTS, *more]
    columns = tuple(Column(extent, torch.float32, at > 0, at) for at, extent in enumerate(extents))
    signature, rng = Signature(columns, torch.device("cpu"), order, takes_complex=True), random.Random(order)
    rows = [random_row(signature, rng) for _ in range(600)]
    table = PointerTable(signature)
    table.set_rows(range(len(rows)), [0] * len(rows))
    rejected = table.bind(list(map(list, zip(*rows))))
    assert rejected == {at: reason for at, row in enumerate(rows) if (reason := obstacle(signature, row))}
    assert 10 < len(rejected) < len(rows) - 10

    words = torch.tensor(table.words).view(-1, len(rows)).T.tolist()
    for at, (row, (numel, _, *addresses)) in enumerate(zip(rows, words)):
        assert numel == (-1 if at in rejected else row[0].nbytes // 4)
        assert at in rejected or addresses == [tensor.data_ptr() for tensor in row]
    written = [tensor for at, row in enumerate(rows) if at not in rejected for tensor in row[1:]]
    assert list(map(id, table.written)) == list(map(id, written))


def test_overlap_is_found_as_by_comparing_all_pairs(either_checks):
    rng, check, answers = random.Random(0), OverlapCheck(), []

    def span():
        return (start := rng.randrange(300)), start + rng.randrange(6)

    written = []
    for _ in range(2000):
        if not written or rng.random() < 0.1:
            written = [span() for _ in range(rng.randrange(14))]
        elif rng.random() < 0.5:
            written[rng.randrange(len(written))] = span()
        read = [span() for _ in range(rng.randrange(4))]
        pairs = ((a, b) for at, a in enumerate(written) for b in written[:at] + read)
        answers.append(any(max(a[0], b[0]) < min(a[1], b[1]) for a, b in pairs))
        first, second, third = (array("q", sum(part, ())) for part in (written[:3], written[3:], read))
        assert check.finds_overlap([first, second], [third]) is answers[-1]
    assert 200 < sum(answers) < 1800


def test_state_is_found_in_any_order(either_checks):
    rng, params = random.Random(0), [Parameter(torch.ones(1)) for _ in range(40)]
    for param in params[::2]:
        param.grad = torch.ones(1)
    for count in range(41):
        keys = params[:count] if count % 2 else ["foreign", *rng.sample(params, count)]
        state, listed = {key: {} for key in keys}, [*params, params[0]]
        grads, states = either_checks.look_up(listed, state)
        assert all(g is p.grad and s is state.get(p) for p, g, s in zip(listed, grads, states, strict=True))


def test_version_counters_advance_as_torchs_do(either_checks):
    base = torch.ones(4)
    view, other = base[1:], base.data
    either_checks.bump_versions([base, inference(base), view])
    assert (base._version, view._version, other._version) == (2, 2, 0)


def test_a_copy_on_write_ends_before_its_address_is_taken(either_checks):
    original = torch.ones(4)
    lazy = torch._lazy_clone(original)
    assert memoryview(either_checks.spans_of([lazy])).cast("q")[0] != original.data_ptr()


@pytest.mark.parametrize("limit", [1, 2, 1000, 2048, 5000, 1 << 25, 1 << 40, (1 << 63) - 1])
@pytest.mark.parametrize("count", [0, 1, 700])
def test_indices_sort_as_torch_sorts_them(limit, count):
    indices, out = torch.randint(limit, (300,))[torch.randint(300, (count,))], torch.empty(4, count).long()
    assert checks().sort_indices(indices.data_ptr(), count, limit, out.data_ptr())
    assert torch.equal(out[:2], torch.stack(indices.sort(stable=True)))


@pytest.mark.parametrize(
    "context",
    [
        torch.inference_mode,
        torch._C._AutoDispatchBelowADInplaceOrView,
        FakeTensorMode,
        lambda: torch.device("meta"),
    ],
)
def test_the_checks_in_cpp_load_wherever_the_first_step_is_taken(context):
    checks.cache_clear()
    with context():
        assert checks().bind is not None
