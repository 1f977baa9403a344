"""Clipping and skipping as ordinary torch ops around a step that has no rule."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters.distributed import are_sharded_alike, is_dtensor, is_pending_sum, local, whole
from optim_compile.adapters.tracing import is_set
from optim_compile.ranks.agreement import Agreement, Flag, Needs, Part, agreement_for
from optim_compile.rules.options import StepOptions
from optim_compile.rules.rule import CLIP_EPSILON
from optim_compile.rules.transforms import at_least_float32, clip_factor
from optim_compile.runtime.lists import require_kernels

from .averages import parameters_of
from .readings import dtype_and_device, record_norm
from .stepper import Stepper


def has_gradients(optimizer: Optimizer) -> bool:
    return any(param.grad is not None for param in parameters_of(optimizer))


def _square_of_norm(optimizer: Optimizer, grads: list[Tensor | None], agreement: Agreement | None) -> Tensor:
    """This rank's share of it."""
    dtype, device = dtype_and_device(optimizer, "grad_norm")
    terms = [torch.zeros((), dtype=dtype, device=device)]
    for index, grad in enumerate(grads):
        if grad is None:
            continue
        is_whole = agreement is None or index in agreement.misplaced
        values = whole(grad) if is_whole else local(grad)
        values = values.coalesce().values() if values.is_sparse else values
        term = (
            torch.linalg.vector_norm(values, dtype=at_least_float32(values.dtype)).square().to(device, dtype)
        )
        copies = 1 if agreement is None else agreement.layout.copies(index, is_whole)
        terms.append(term if copies == 1 else term.double() / copies)
    square, scale = torch.stack(terms).sum(), vars(optimizer).get("grad_scale")
    return square if scale is None else square / scale.reshape(()).square()


def _is_misplaced(param: Tensor, grad: Tensor | None) -> bool:
    return (
        grad is not None and is_dtensor(grad) and (is_pending_sum(grad) or not are_sharded_alike(grad, param))
    )


class Admission:
    """Entered around one step. It joins the other ranks, takes the norm, clips, and decides to skip.

    `gathers` if the step needs all shards of a tensor. `check` raises now what the step would raise; it is
    called only if there are ranks to tell. `check_storage` is always called before any tensor is read.
    `options` default to the stepper's.
    """

    def __init__(
        self,
        stepper: Stepper,
        optimizer: Optimizer,
        check: Callable[[], None] | None,
        check_storage: Callable[[], None] | None,
        gathers: bool = False,
        options: StepOptions | None = None,
    ) -> None:
        self._options = options or stepper.options
        self.has_looked = self.has_seen_gradients = False
        self._check_storage = check_storage or (lambda: None)
        self._stepper, self._optimizer, self._check, self._gathers = stepper, optimizer, check, gathers
        self._given_zeros: list[Tensor] = []
        self._first: Agreement | None = None

    def __enter__(self) -> "Admission":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for param in self._given_zeros:
            param.grad = None
        # A step without a rule may fail where no check foresaw it, most likely the first time.
        if self._first is not None and isinstance(error, Exception | None):
            self._first.share_outcome(error)

    def admits_gradients(self) -> bool:
        """Clips them in place. False if the step must be skipped, which the host has to wait to know."""
        optimizer = self._optimizer
        options, has_ranks = self._options, self._stepper.team.may_have_ranks()
        if not (options.needs_norm or has_ranks):
            self._check_storage()
            return True
        with torch.no_grad():
            square, found_inf = self._square_and_flag(has_ranks)
            if not options.needs_norm:
                return True
            self.has_looked = True
            self.has_seen_gradients |= has_gradients(optimizer)  # Other ranks may have just added zeros.
            skips = record_norm(optimizer, options, square**0.5, found_inf)
            if options.skip_nonfinite and is_set(skips):
                return False
            if options.max_grad_norm not in (None, math.inf):
                factor = clip_factor(vars(optimizer)["grad_norm"], options.max_grad_norm, CLIP_EPSILON)
                for grad in (param.grad for param in parameters_of(optimizer) if param.grad is not None):
                    grad.mul_(factor.to(grad.device))
        return True

    def _square_and_flag(self, has_ranks: bool) -> tuple[Part, Flag]:
        optimizer, params = self._optimizer, parameters_of(self._optimizer)
        grads, found_inf = [param.grad for param in params], vars(optimizer).get("found_inf")
        stepper, needs_norm = self._stepper, self._options.needs_norm
        # Any step might reduce its DTensors, and no flag on the device can stop it.
        needs = Needs(int(needs_norm), whole_tensors=self._gathers or needs_norm, waits=True)
        agreement = (
            agreement_for(stepper.team, stepper.name, needs, params, grads, found_inf) if has_ranks else None
        )
        part = partial(_square_of_norm, optimizer, grads, agreement) if needs_norm else float
        if agreement is None:
            self._check_storage()
            return part(), found_inf
        square = agreement.run(lambda: self._meet(agreement, params, grads, part))
        if agreement.is_first:
            self._first = agreement
        return math.nan if square is None else square, agreement.found_inf

    def _meet(
        self, agreement: Agreement, params: list[Tensor], grads: list[Tensor | None], part: Callable[[], Part]
    ) -> Part:
        self._check_storage()
        dtensors = agreement.layout.dtensors
        for index in dtensors:
            if params[index].grad is not grads[index]:  # zeros, where other ranks have a gradient
                params[index].grad = grads[index]
                self._given_zeros.append(params[index])
        if agreement.is_first and self._stepper.fallbacks.strict:
            require_kernels(self._stepper.name, self._stepper.backend, params)
        if self._check:
            self._check()
        agreement.declare([index for index in dtensors if _is_misplaced(params[index], grads[index])])
        return agreement.meet(part)
