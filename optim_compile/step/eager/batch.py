"""Parameters that can take one eager update together, and the for-loop and foreach ways to do it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from optim_compile.adapters.distributed import sharded_like, whole
from optim_compile.adapters.tracing import refusing_random_ops
from optim_compile.rules.generators import rewound
from optim_compile.rules.rule import GRAD_SQUARE, Hypers, Variant, is_on_host
from optim_compile.rules.scalars import Scalar, is_number
from optim_compile.rules.state import RuleState, store

from .tensor_list import LoopList, ScalarList, TensorList

_MANY_COUNTERS = 8  # from here on one foreach op is quicker than a fill for each


class Batch(NamedTuple):
    """Of one group, device and dtype. `state` has a column for each of the variant's keys."""

    variant: Variant
    is_new: bool
    param_dtype: torch.dtype
    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    state: Sequence[Sequence[Tensor]]
    are_entries: bool = False  # copies of what a sparse gradient names

    def as_real(self) -> "Batch":
        if not self.params[0].is_complex() or self.grads[0].is_sparse:
            return self
        first_buffer = len(self.variant.counter_keys)
        params, grads, *buffers = (
            list(map(torch.view_as_real, column))
            for column in (self.params, self.grads, *self.state[first_buffer:])
        )
        return self._replace(params=params, grads=grads, state=[*self.state[:first_buffer], *buffers])

    def rows(self, rows: Sequence[int]) -> "Batch":
        params, grads, *state = (
            [column[row] for row in rows] for column in (self.params, self.grads, *self.state)
        )
        return self._replace(params=params, grads=grads, state=state)

    def rule_state(self, stored: dict[str, Any], numbers: dict[str, float]) -> RuleState:
        """`stored` has a tensor or a list for each key, and `numbers` the counters that the host has read."""
        state = self.variant.state(self.is_new, self.param_dtype, stored)
        for key in self.variant.counter_keys:
            vars(state)[key] = numbers[key] if key in numbers else Scalar(stored[key])
        return state


def _by_counters(batch: Batch) -> list[tuple[Batch, dict[str, float]]]:
    """Parts whose counters on the host are equal, so the scalar maths runs on numbers, in float64."""
    numbers = {
        key: list(map(Tensor.item, column))
        for key, column in zip(batch.variant.counter_keys, batch.state)
        if is_on_host(column[0])
    }
    if all(column.count(column[0]) == len(column) for column in numbers.values()):
        return [(batch, {key: column[0] for key, column in numbers.items()})]
    parts = defaultdict(list)
    for row, values in enumerate(zip(*numbers.values())):
        parts[values].append(row)
    return [(batch.rows(rows), dict(zip(numbers, values))) for values, rows in parts.items()]


def _fill_counters(counters: Sequence[Tensor], value: float) -> None:
    """For counters on the host."""
    if len(counters) < _MANY_COUNTERS:
        for counter in counters:
            counter.fill_(value)
    else:
        source = torch.tensor(value, dtype=torch.float64, device="cpu")
        torch._foreach_copy_(list(counters), [source] * len(counters))


def _update_lists(batch: Batch, numbers: dict[str, float], hypers: Hypers, kind: type[TensorList]) -> None:
    stored = dict(zip(batch.variant.state_keys, map(kind, batch.state)))
    state = batch.rule_state(stored, numbers)
    batch.variant.apply(kind(batch.params), kind(batch.grads), state, hypers, not batch.are_entries)
    for key in numbers:
        if type(value := getattr(state, key)) is float:
            _fill_counters(stored.pop(key).tensors, value)
    store(state, stored)


def _update_each(batch: Batch, numbers: dict[str, float], hypers: Hypers) -> None:
    """All counters are among `numbers`. One state object serves all parameters, which is quicker."""
    variant, finishes = batch.variant, not batch.are_entries
    columns = dict(zip(variant.state_keys, batch.state))
    counters = [(key, columns.pop(key), defaultdict[float, list[Tensor]](list)) for key in numbers]
    buffers, state = list(columns.items()), variant.state(batch.is_new, batch.param_dtype, numbers)
    values, shared = vars(state), dict(vars(state))
    size, apply = len(shared) + len(buffers), variant.apply
    for row, (param, grad) in enumerate(zip(batch.params, batch.grads)):
        for key, column in buffers:
            values[key] = column[row]
        apply(param, grad, state, hypers, finishes)
        for key, column in buffers:
            if values[key] is not column[row]:
                column[row].copy_(values[key])
        for key, column, by_value in counters:
            if type(value := values[key]) is float:
                by_value[value].append(column[row])
            else:
                store(state, {key: column[row]})
        if len(values) > size:  # the rule has added a name of its own
            values.clear()
        values.update(shared)
    for _, _, by_value in counters:
        for value, tensors in by_value.items():
            _fill_counters(tensors, value)


def _refuse_draw() -> None:
    raise RuntimeError("the rule draws a random number")


def _try_on_lists(batch: Batch, hypers: Hypers) -> bool:
    variant, like = batch.variant, batch.params[0]
    shapes = [(2,), (3,)] if variant.flags.get("is_vector") else [(2, 3), (2, 3, 4)]
    ones = partial(torch.ones, dtype=like.dtype, device=like.device)
    params, grads = ([ones(shape) for shape in shapes] for _ in range(2))
    stored = dict(zip(variant.state_keys, batch.state))
    counters = [[stored[key][0].clone() for _ in params] for key in variant.counter_keys]
    buffers = [
        [ones(item.shape_for(param), dtype=stored[item.key][0].dtype) for param in params]
        for item in variant.buffers
    ]
    ((trial, numbers),) = _by_counters(batch._replace(params=params, grads=grads, state=counters + buffers))
    with rewound() as generators, refusing_random_ops(_refuse_draw):
        try:
            with generators.watching():
                for name in variant.rule.totals:
                    list(_terms(trial, numbers, name, hypers, None, foreach=True))
                _update_lists(trial, numbers, hypers, TensorList)
        except Exception:  # The for-loop raises it again if the rule itself is at fault.
            return False
    return not generators.has_drawn


_takes_lists: WeakKeyDictionary[Variant, bool] = WeakKeyDictionary()


def can_take_lists(batch: Batch, hypers: Hypers) -> bool:
    """False for a user's rule that branches on a tensor or draws, so that it needs a call for each."""
    if batch.variant.rule.name:
        return True
    if batch.variant not in _takes_lists:
        _takes_lists[batch.variant] = _try_on_lists(batch, hypers)
    return _takes_lists[batch.variant]


def update(batch: Batch, hypers: Hypers, has_tensor_hypers: bool, foreach: bool) -> None:
    for part, numbers in _by_counters(batch.as_real()):
        if foreach and can_take_lists(part, hypers):
            _update_lists(part, numbers, hypers, TensorList)
        elif has_tensor_hypers or len(numbers) < len(batch.variant.counter_keys):
            for row in range(len(part.params)):
                _update_lists(part.rows([row]), numbers, hypers, LoopList)
        else:
            _update_each(part, numbers, hypers)


def _are_rows(entries: Any) -> bool:
    """Torch has faster ops for those than for any index."""
    return entries is not ... and len(entries) == 1


def _taken(tensor: Tensor, entries: Any) -> Tensor:
    return (tensor.index_select(0, entries[0]) if _are_rows(entries) else tensor[entries]).resolve_conj()


def _plain_copy(batch: Batch) -> tuple[Batch, Any]:
    """One parameter without conjugate views, cut down to a sparse gradient's entries; and which those are."""
    first_buffer, grad = len(batch.variant.counter_keys), batch.grads[0]
    entries: Any = ...
    if grad.is_sparse:
        grad = grad.coalesce()
        entries, grad = tuple(grad.indices()), grad.values()
    param, *buffers = (
        column if column[0].is_sparse else [_taken(column[0], entries)]
        for column in (batch.params, *batch.state[first_buffer:])
    )
    state = [*batch.state[:first_buffer], *buffers]
    plain = batch._replace(params=param, grads=[grad.resolve_conj()], state=state)
    return plain, entries


def update_gathered(batch: Batch, hypers: Hypers, has_tensor_hypers: bool) -> None:
    """One DTensor whose rule needs whole matrices."""
    originals = [column[0] for column in (batch.params, *batch.state)]
    param, *state = copies = [[whole(tensor)] for tensor in originals]
    gathered = batch._replace(params=param, grads=[whole(batch.grads[0])], state=state)
    update(gathered, hypers, has_tensor_hypers, foreach=False)
    for original, (copy,) in zip(originals, copies):
        original.copy_(sharded_like(original, copy))


def update_alone(batch: Batch, hypers: Hypers, has_tensor_hypers: bool) -> None:
    """One parameter, perhaps sparse or a conjugate view: those update plain copies and write them back."""
    rule, first_buffer, grad = batch.variant.rule, len(batch.variant.counter_keys), batch.grads[0]
    originals = [column[0] for column in (batch.params, *batch.state[first_buffer:])]
    if rule.sparse == "whole" if grad.is_sparse else not any(t.is_conj() for t in (grad, *originals)):
        return update(batch, hypers, has_tensor_hypers, foreach=False)
    plain, entries = _plain_copy(batch._replace(are_entries=grad.is_sparse))
    update(plain, hypers, has_tensor_hypers, foreach=False)
    for original, (copy,) in zip(originals, (plain.params, *plain.state[first_buffer:])):
        if _are_rows(entries):
            original.index_copy_(0, entries[0], copy)
        else:
            original[entries] = copy
    if plain.are_entries and rule.finish is not None:
        stored = {key: column[0] for key, column in zip(batch.variant.state_keys, batch.state)}
        rule.finish(batch.params[0], batch.rule_state(stored, {}), hypers)


def _terms(
    batch: Batch, numbers: dict[str, float], name: str, hypers: Hypers, scale: Tensor | None, foreach: bool
) -> Iterator[float | Tensor]:
    """A number or a tensor for each parameter, or one for several."""
    variant, reads_state = batch.variant, name != GRAD_SQUARE
    columns: list[Any] = [batch.params, batch.grads, *(batch.state if reads_state else ())]
    rows: Any = [map(TensorList, columns)] if foreach else zip(*columns)
    count = len(batch.params) if foreach else 1
    for param, grad, *stored in rows:
        state = batch.rule_state(dict(zip(variant.state_keys, stored)), numbers) if reads_state else None
        term = variant.total(name, param, grad if scale is None else grad / scale, state, hypers)
        term = term.held if isinstance(term, Scalar) else term
        if is_number(term):
            yield float(term) * count
        elif isinstance(term, ScalarList):
            yield term.vector.sum()
        elif isinstance(term, TensorList):
            yield from term.tensors
        else:
            yield term if count == 1 else term * count


def total(
    batch: Batch, name: str, hypers: Hypers, grad_scale: Tensor | None, foreach: bool
) -> float | Tensor:
    """The batch's part of one of the rule's totals."""
    if batch.grads[0].is_sparse or batch.grads[0].is_conj() or batch.params[0].is_conj():
        batch, _ = _plain_copy(batch)
    batch = batch.as_real()
    foreach = foreach and (name == GRAD_SQUARE or can_take_lists(batch, hypers))
    scale = None if grad_scale is None else grad_scale.reshape(()).to(batch.grads[0].device)
    parts = [(batch, {})] if name == GRAD_SQUARE else _by_counters(batch)
    terms = [term for part, numbers in parts for term in _terms(part, numbers, name, hypers, scale, foreach)]
    number = sum([term for term in terms if isinstance(term, float)])
    if not (tensors := [term for term in terms if isinstance(term, Tensor)]):
        return number
    stacked = torch.stack(tensors)
    result = whole(stacked.sum(dtype=torch.promote_types(stacked.dtype, torch.float32)))
    if is_on_host(result):
        return result.item() + number
    return result + number if number else result
