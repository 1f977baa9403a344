"""The ways to take one optimizer's step: ours, torch's, and a peer's."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

import torch
from torch.optim import Optimizer

from optim_compile import optimizers
from optim_compile.frontend.optimizer import SteppedOptimizer
from optim_compile.optimizers import compiling

from ..harness.trial import Step
from .cells import LAYOUTS, OUR_PATHS, PEERS, STORAGE_OPTIONS, Cell
from .parameter_sets import CHANGING_SETS, EMBEDDINGS, shapes_of
from .recipes import MAX_NORM, by_hand, keywords_of, master_copies, through_copies
from .workloads import Builder, Params


def _takes(cls: Callable[..., Optimizer], keyword: str) -> bool:
    return keyword in inspect.signature(cls).parameters


def _selecting(cls: Callable[..., Optimizer], way: str) -> dict[str, bool] | None:
    """The keywords that make `cls` step this way, or None if it cannot."""
    if way in ("foreach", "fused"):
        return {way: True} if _takes(cls, way) else None
    return {"foreach": way != "for-loop"} if _takes(cls, "foreach") else {}


@dataclass(frozen=True)
class Algorithm:
    """An algorithm, with our class for it and the class that ours is held against. One may be None."""

    name: str
    ours: type[Optimizer] | None
    stock: type[Optimizer] | None
    arguments: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def named(cls, name: str, arguments: dict[str, Any]) -> "Algorithm":
        stock = getattr(torch.optim, name, None)
        if stock is None and find_spec("timm"):
            stock = getattr(import_module("timm.optim"), name, None)
        return cls(name, getattr(optimizers, name), stock, arguments)

    @classmethod
    def of_class(cls, found: type[Optimizer], arguments: dict[str, Any]) -> "Algorithm":
        name = found.__name__
        if name in optimizers.__all__ and found in (getattr(optimizers, name), vars(torch.optim).get(name)):
            return cls.named(name, arguments)
        ours, stock = (found, None) if issubclass(found, SteppedOptimizer) else (None, found)
        return cls(f"{found.__module__}:{name}", ours, stock, arguments)

    @property
    def main_class(self) -> type[Optimizer]:
        found = self.ours or self.stock
        assert found is not None
        return found

    @property
    def library(self) -> str:
        return (self.stock or Optimizer).__module__.partition(".")[0]

    @property
    def takes_only_matrices(self) -> bool:
        return self.ours is optimizers.Muon

    def why_inapplicable(self, cell: Cell) -> str | None:
        """Why this cell makes no sense, if it does not."""
        rule, is_sparse = compiling.rule_of(self.main_class), cell.params in EMBEDDINGS
        if issubclass(self.main_class, (optimizers.LBFGS, torch.optim.LBFGS)):
            return "its step needs a closure, and its time depends on that closure and on its history"
        if rule and rule.sparse == "only" and not is_sparse:
            return f"it needs sparse gradients, as in --params {next(iter(EMBEDDINGS))}"
        if is_sparse and (self.takes_only_matrices or (rule and rule.sparse == "refuse")):
            return "it takes no sparse gradients"
        if is_sparse and (cell.layout != LAYOUTS[0] or "ema" in cell.options):
            return "a sparse gradient has one layout, and no kernel that averages"
        if cell.layout == "channels_last" and (
            self.takes_only_matrices or all(len(shape) != 4 for shape in shapes_of(cell.params))
        ):
            return "channels_last changes only convolution weights, and it steps none here"
        if self.takes_only_matrices and all(len(shape) != 2 for shape in shapes_of(cell.params)):
            return "it steps only matrices, and this set has none"
        if cell.params == "splatting" and cell.layout != LAYOUTS[0]:
            return "each step has new gradients, which are in no shared buffer"
        if cell.params == "splatting" and "ema" in cell.options:
            return "torch's recipe for an average cannot follow parameters that are replaced"
        if cell.params in ("experts-start", "experts", "unfreezing") and "ema" in cell.options:
            return "torch's recipe would average every parameter, and ours only those with a gradient"
        if rule is None and set(STORAGE_OPTIONS).intersection(cell.options):
            return "narrow state, master weights and stochastic rounding need an optimizer with a rule"
        if {"bf16-state", "int8-state"}.issubset(cell.options):
            return "the state has one dtype"
        if "master" in cell.options and cell.dtype not in ("bfloat16", "float16"):
            return "master weights need --dtype bfloat16 or float16"
        if "master" in cell.options and (is_sparse or cell.params in CHANGING_SETS):
            return "torch's recipe for master weights needs the same dense gradients at each step"
        if "stochastic" in cell.options and cell.dtype != "bfloat16":
            return "stochastic rounding needs --dtype bfloat16"
        return None

    def builder(self, path: str, cell: Cell) -> Builder | None:
        """Returns None if there is no such path. All choices are made here, since building may be timed."""
        arguments, options = dict(self.arguments), set(cell.options)
        if self.ours is optimizers.SGD and cell.params not in EMBEDDINGS:
            arguments.setdefault("momentum", 0.9)
        if "clip" in options and _takes(self.main_class, "max_grad_norm"):  # The class clips by itself.
            options.remove("clip")
            arguments.setdefault("max_grad_norm", MAX_NORM)

        cls: Callable[..., Optimizer] | None
        way = path.removeprefix("torch-")
        if path in PEERS:
            cls = resolve_name(PEERS[path]) if self.ours is optimizers.AdamW else None
            arguments.setdefault("weight_decay", 0.01)
        elif path == "compile":
            cls = self.stock if self.ours is None or (self.stock and self.library == "torch") else self.ours
        else:
            cls = self.ours if path in OUR_PATHS else self.stock
            if cls is None or (selection := _selecting(cls, way)) is None:
                return None
            arguments |= selection
        if cls is None:
            return None
        keywords = keywords_of(options)

        def build(params: Params) -> tuple[Optimizer, Step]:
            step: Step
            if path == "compile":
                optimizer = compiling.compile(cls(params, **arguments), **keywords)
                step = optimizer.step
            elif path in OUR_PATHS:
                optimizer = cls(params, **arguments | keywords)
                step = optimizer.step
            else:
                stepped = master_copies(params) if "master" in options else params
                optimizer = cls(stepped, **arguments)
                step = by_hand(optimizer, options, foreach=way != "for-loop")
                if "master" in options:
                    step = through_copies(step, params, stepped)
            return optimizer, torch.compile(step) if path in ("torch.compile", "torch-compiled") else step

        return build
