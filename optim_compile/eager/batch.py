"""Parameters that can take one eager update together, and the for-loop and foreach ways to do it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..adapters.distributed import sharded_like, whole
from ..rule import Hypers, Variant, is_on_host
from .tensor_list import LoopList, ScalarList, TensorList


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

    def namespace(self, columns: Iterable[Any] = ()) -> SimpleNamespace:
        stored = dict(zip(self.variant.state_keys, columns))
        return SimpleNamespace(is_new=self.is_new, param_dtype=self.param_dtype, **stored)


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


def _update_lists(batch: Batch, numbers: dict[str, float], hypers: Hypers, kind: type[TensorList]) -> None:
    stored = dict(zip(batch.variant.state_keys, map(kind, batch.state)))
    state = batch.namespace((stored | numbers).values())
    batch.variant.apply(kind(batch.params), kind(batch.grads), state, hypers, not batch.are_entries)
    for key, column in stored.items():
        value = getattr(state, key)
        if isinstance(value, (int, float)):
            for counter in column.tensors:
                counter.fill_(value)
        elif value is not column:
            column.copy_(value)


def _update_each(batch: Batch, numbers: dict[str, float], hypers: Hypers) -> None:
    keys, apply = batch.variant.state_keys, batch.variant.apply
    state, finishes = batch.namespace(), not batch.are_entries
    values: dict[str, Any] = vars(state)
    columns = list(zip(keys, batch.state))
    for row, (param, grad) in enumerate(zip(batch.params, batch.grads)):
        for key, column in columns:
            values[key] = numbers[key] if key in numbers else column[row]
        apply(param, grad, state, hypers, finishes)
        for key, column in columns:
            if key in numbers:
                column[row].fill_(values[key])
            elif values[key] is not column[row]:
                column[row].copy_(values[key])


def update(batch: Batch, hypers: Hypers, has_tensor_hypers: bool, foreach: bool) -> None:
    for part, numbers in _by_counters(batch.as_real()):
        if foreach:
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
        rule.finish(batch.params[0], batch.namespace(column[0] for column in batch.state), hypers)


def total(
    batch: Batch, name: str, hypers: Hypers, grad_scale: Tensor | None, foreach: bool
) -> float | Tensor:
    """The batch's part of one of the rule's totals."""
    if batch.grads[0].is_sparse or batch.grads[0].is_conj() or batch.params[0].is_conj():
        batch, _ = _plain_copy(batch)
    batch, scale = batch.as_real(), None if grad_scale is None else grad_scale.reshape(())
    columns: list[Any] = [batch.params, batch.grads, *batch.state]
    terms, state = [], batch.namespace()
    rows: Any = [map(TensorList, columns)] if foreach else zip(*columns)
    for param, grad, *stored in rows:
        vars(state).update(zip(batch.variant.state_keys, stored))
        unscaled = grad if scale is None else grad / scale.to(batch.grads[0].device)
        terms.append(batch.variant.total(name, param, unscaled, state, hypers))
    if isinstance(terms[0], float):
        return sum(terms)
    if foreach:
        terms = [terms[0].vector] if isinstance(terms[0], ScalarList) else terms[0].tensors
    result = whole(torch.stack(terms).sum())
    return result.item() if is_on_host(result) else result
