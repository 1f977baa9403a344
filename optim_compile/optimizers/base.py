"""The base class of our optimizers: checks arguments and loads checkpoints."""

import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Unpack

from optim_compile.frontend.optimizer import SteppedOptimizer
from optim_compile.rules.new_state import make_counter
from optim_compile.rules.options import GROUP_OPTIONS, OptionKeywords
from optim_compile.rules.rule import Counter, Rule
from optim_compile.step.procedure_stepper import Procedure, ProcedureStepper
from optim_compile.step.rule_stepper import RuleStepper
from optim_compile.step.stepper import CompileSettings, Stepper

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
Number = float | Tensor
Betas = tuple[Number, Number]

_OPTIONAL_KEYS = {
    "foreach": None,
    "fused": None,
    "maximize": False,
    "differentiable": False,
    "capturable": False,
}
_LABELS = {"lr": "learning rate", "eps": "epsilon value"}


def arguments(frame_locals: dict[str, Any]) -> dict[str, Any]:
    """A constructor's hyperparameters, given its `locals()`."""
    others = ("self", "params", "options", "__class__")
    return {name: value for name, value in frame_locals.items() if name not in others}


def require_one_element(name: str, value: Any) -> None:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"Tensor {name} must be 1-element")


def require_non_negative(defaults: dict[str, Any], *names: str) -> None:
    for name in names:
        require_one_element(name, defaults[name])
        if not defaults[name] >= 0:
            raise ValueError(f"Invalid {_LABELS.get(name, f'{name} value')}: {defaults[name]}")


def require_betas(betas: Betas) -> None:
    for index, beta in enumerate(betas):
        require_one_element(f"betas[{index}]", beta)
        if not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta}")


def stepper_for(cls: Any, optimizer: Optimizer, settings: CompileSettings | None) -> Stepper:
    """One that steps the optimizer by the algorithm of one of our classes."""
    if issubclass(cls, RuleOptimizer):
        return RuleStepper(optimizer, settings, cls.rule)
    return ProcedureStepper(optimizer, settings, cls.procedure())


class ProcedureOptimizer(SteppedOptimizer):
    """An optimizer that is more than a rule."""

    procedure: ClassVar[type[Procedure]]

    def _new_stepper(self, settings: CompileSettings | None) -> Stepper:
        return stepper_for(type(self), self, settings)


class RuleOptimizer(SteppedOptimizer):
    """An optimizer whose for-loop, foreach and fused paths all come from its `rule`."""

    rule: ClassVar[Rule]

    def _new_stepper(self, settings: CompileSettings | None) -> Stepper:
        return stepper_for(type(self), self, settings)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "rule" in vars(cls) and cls.__module__.rpartition(".")[0] == __package__:
            cls.rule = cls.rule.named(cls.__name__)

    def __init__(self, params: Params, defaults: dict[str, Any], **options: Unpack[OptionKeywords]) -> None:
        if defaults.get("fused"):
            if defaults.get("differentiable"):
                raise RuntimeError("`fused` does not support `differentiable`")
            if defaults.get("foreach"):
                raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
        super().__init__(params, defaults, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        names = (
            OptionKeywords.__annotations__.keys() & param_group if isinstance(param_group, dict) else set()
        )
        for name in names.difference(GROUP_OPTIONS):
            # ZeRO copies its constructor's keywords into the groups, where they agree with the options.
            is_in_force = param_group[name] == getattr(self._stepper.options, name)
            if not (is_in_force or name in self.defaults or name in self.rule.group_keys):
                warnings.warn(
                    f"`{name}` applies to the whole optimizer; in a group it does nothing", stacklevel=2
                )
        if names:
            self._stepper.options.changed(self._stepper.overrides_of(param_group))
        super().add_param_group(param_group)
        self._set_clock(self.param_groups[-1])

    def _set_clock(self, group: dict[str, Any]) -> None:
        """On the parameters' device, so that it can count without the host knowing of a skip."""
        if key := self.rule.clock:
            device = group["params"][0].device if group["params"] else "cpu"
            group[key] = torch.as_tensor(group.get(key, 0), dtype=torch.float32, device=device).clone()

    # GradScaler leaves unscaling to us. It changes what trainers do, so only where torch has it too.
    _step_supports_amp_scaling = cast(bool, cached_property(lambda self: bool(self.defaults.get("fused"))))

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(_unfuse_complex_groups, prepend=True):
            return super().state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        replaced = vars(self).get("param_groups", ())
        super().__setstate__(state)
        for index, group in enumerate(self.param_groups):
            self._complete_group(group, replaced[index] if index < len(replaced) else {})
            self._restore_counters(group)
            self._set_clock(group)

    def _complete_group(self, group: dict[str, Any], replaced: dict[str, Any]) -> None:
        """An option that an older file lacks was off when that file was written."""
        off = {name: value for name, value in _OPTIONAL_KEYS.items() if name in replaced}
        for name, value in (
            off | dict.fromkeys(self.rule.flags, False) | dict.fromkeys(self.rule.terms, 0)
        ).items():
            group.setdefault(name, value)

    def _restore_counters(self, group: dict[str, Any]) -> None:
        counters = [item for item in self.rule.state if isinstance(item, Counter)]
        for param in group["params"]:
            state = self.state.get(param, {})
            for counter in counters:
                value = state.get(counter.key)
                if isinstance(value, (int, float)):
                    state[counter.key] = make_counter(counter, value, param, group)


def _unfuse_complex_groups(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Torch's fused kernels refuse complex parameters, so it could not train on from such a checkpoint."""
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups):
        if saved.get("fused") and any(param.is_complex() for param in group["params"]):
            saved["fused"] = None
