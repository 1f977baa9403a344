"""Parameters that can take one eager update together, and the for-loop and foreach ways to do it."""

from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..rule import Hypers, Variant, is_on_host
from .tensor_list import LoopList, TensorList


class Batch(NamedTuple):
    """Of one group, device and dtype. `state` has a column for each of the variant's keys."""

    variant: Variant
    is_new: bool
    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    state: Sequence[Sequence[Tensor]]

    def as_real(self) -> "Batch":
        if not self.params[0].is_complex() or self.grads[0].is_sparse:
            return self
        first_buffer = len(self.variant.counter_keys)
        params, grads, *buffers = (
            list(map(torch.view_as_real, column))
            for column in (self.params, self.grads, *self.state[first_buffer:])
        )
        return Batch(self.variant, self.is_new, params, grads, [*self.state[:first_buffer], *buffers])

    def rows(self, rows: Sequence[int]) -> "Batch":
        params, grads, *state = (
            [column[row] for row in rows] for column in (self.params, self.grads, *self.state)
        )
        return Batch(self.variant, self.is_new, params, grads, state)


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
    state = SimpleNamespace(is_new=batch.is_new, **stored | numbers)
    batch.variant.apply(kind(batch.params), kind(batch.grads), state, hypers)
    for key, column in stored.items():
        value = getattr(state, key)
        if isinstance(value, (int, float)):
            for counter in column.tensors:
                counter.fill_(value)
        elif value is not column:
            column.copy_(value)


def _update_each(batch: Batch, numbers: dict[str, float], hypers: Hypers) -> None:
    keys, apply = batch.variant.state_keys, batch.variant.apply
    state = SimpleNamespace(is_new=batch.is_new)
    values: dict[str, Any] = vars(state)
    columns = list(zip(keys, batch.state))
    for row, (param, grad) in enumerate(zip(batch.params, batch.grads)):
        for key, column in columns:
            values[key] = numbers[key] if key in numbers else column[row]
        apply(param, grad, state, hypers)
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


def update_alone(batch: Batch, hypers: Hypers, has_tensor_hypers: bool) -> None:
    """One parameter, perhaps sparse or a conjugate view: those update plain copies and write them back."""
    first_buffer = len(batch.variant.counter_keys)
    grad, originals = batch.grads[0], [column[0] for column in (batch.params, *batch.state[first_buffer:])]
    entries: Any = ...
    if grad.is_sparse and batch.variant.rule.sparse == "entries":
        grad = grad.coalesce()
        entries, grad = tuple(grad.indices()), grad.values()
    elif not any(tensor.is_conj() for tensor in (grad, *originals)):
        return update(batch, hypers, has_tensor_hypers, foreach=False)
    param, *buffers = copies = [tensor[entries].resolve_conj() for tensor in originals]
    state = [*batch.state[:first_buffer], *([buffer] for buffer in buffers)]
    plain = Batch(batch.variant, batch.is_new, [param], [grad.resolve_conj()], state)
    update(plain, hypers, has_tensor_hypers, foreach=False)
    for original, copy in zip(originals, copies):
        original[entries] = copy
