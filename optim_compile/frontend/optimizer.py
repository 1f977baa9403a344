"""The base of every optimizer whose `step` is ours. It joins a stepper to torch's `Optimizer` protocol."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Unpack

from optim_compile.adapters import core
from optim_compile.ranks.hidden_shards import refuse_hidden_shards
from optim_compile.rules.options import NO_OPTIONS, OptionKeywords, StepOptions
from optim_compile.step.method_code import stepping_methods
from optim_compile.step.readings import dtype_and_device
from optim_compile.step.stepper import (
    Closure,
    CompileSettings,
    Enclosure,
    Stepper,
    groups_of,
    loss_of,
    refuse_differentiable,
)

from . import checkpoints, zero
from .graph.declarations import is_whole_function
from .graph.traced import update_in_graph
from .wrappers import unwrapped

_SAVED_OPTIONS = "_step_options"  # This is their key in a pickle.


def _step_alone(is_compiled: bool) -> Callable[..., Any]:
    """Hooks see the arguments of `step`, so `is_compiled` cannot be one."""
    return lambda self, *a, **k: (self._stepper.in_backward or self._stepper).step(self, is_compiled, *a, **k)


_STEP_ALONE = {is_compiled: _step_alone(is_compiled) for is_compiled in (False, True)}
_STEP_WITH_HOOKS = {key: Optimizer.profile_hook_step(step) for key, step in _STEP_ALONE.items()}


def _step_in_graph(self: "SteppedOptimizer", closure: Closure | None = None) -> Any:
    loss = loss_of(closure)
    update_in_graph(self)
    self._opt_called = True
    return loss


_step_in_graph_with_hooks = Optimizer.profile_hook_step(_step_in_graph)


@core.never_traced
def _step_outside_graph(self: "SteppedOptimizer", args: Any, kwargs: Any, is_compiled: bool) -> Any:
    return self._step_untraced(args, kwargs, is_compiled)


def _step(self: "SteppedOptimizer", *args: Any, **kwargs: Any) -> Any:
    """Takes one optimization step, and returns what `closure` returns if one is given."""
    if not torch.compiler.is_dynamo_compiling():
        return self._step_untraced(args, kwargs, self._stepper.is_compiled)
    has_rule = self._stepper.rule is not None
    if has_rule and self.defaults.get("differentiable"):
        return _step_outside_graph(self, args, kwargs, False)
    if not args and not kwargs and is_whole_function():
        return torch.ops.optim_compile.step(self._stepper.handle)
    if not has_rule or self._stepper.outer_step is not None or self._stepper.in_backward is not None:
        return _step_outside_graph(self, args, kwargs, True)
    if self._stepper.runs_hooks and core.has_step_hooks(self):
        return _step_in_graph_with_hooks(self, *args, **kwargs)
    return _step_in_graph(self, *args, **kwargs)


class SteppedOptimizer(Optimizer):
    # `compile` sets this on the class that it derives from the optimizer's own.
    _uncompiled: ClassVar[Any] = None
    _has_own_step: ClassVar[bool]  # It is False if a subclass overrides `step`.
    _last_namesake: ClassVar[type]
    _stepper: Stepper
    _opt_called: bool
    # Only the options that need them add these.
    grad_norm: Tensor
    skipped_steps: Tensor

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Gives each class its own copy of `step`, which presents itself as the step that it replaces."""
        super().__init_subclass__(**kwargs)
        later = cls.__mro__[cls.__mro__.index(SteppedOptimizer) :]
        namesakes = [
            base for base in later if Optimizer in base.__bases__ and base in vars(torch.optim).values()
        ]
        cls._last_namesake = namesakes[-1] if namesakes else SteppedOptimizer
        is_first = SteppedOptimizer in cls.__bases__ and "step" not in vars(cls)
        cls._has_own_step = is_first or core.is_step_code(getattr(cls.step, "__code__", None))
        if cls._has_own_step:
            written = cls._uncompiled.step if cls._uncompiled else _step_in_graph
            own = core.copy_of_step(_step, cls)
            own.__doc__, own.__signature__ = written.__doc__ or _step.__doc__, inspect.signature(written)
            cls.step = own  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        self._attach(self._new_stepper(CompileSettings() if cls._uncompiled else None))
        return self

    def __init__(self, params: Any, defaults: dict[str, Any], **options: Unpack[OptionKeywords]) -> None:
        # `add_param_group` compares the options with a group's.
        self._stepper.configure(NO_OPTIONS.changed(options))
        self._past_namesakes().__init__(params, defaults)
        zero.notice_construction(self, options)
        self._set_options(self._stepper.options, before=NO_OPTIONS)

    def _past_namesakes(self) -> Any:
        """`super()`, less the `torch.optim` classes that ours derive from only to pass `isinstance`."""
        return super(self._last_namesake, self)

    def _new_stepper(self, settings: CompileSettings | None) -> Stepper:
        raise NotImplementedError

    def _attach(self, stepper: Stepper) -> None:
        from optim_compile.adapters import dynamo

        dynamo.trace_as_plain_object(type(self))
        stepper.runs_hooks &= self._has_own_step
        vars(self)["_stepper"] = stepper

    def _replace_stepper(self, settings: CompileSettings | None, options: StepOptions) -> None:
        """Replaces the stepper with one for the class as it is now. If that raises, nothing has changed."""
        stepper, earlier = self._new_stepper(settings), vars(self).get("_stepper")
        if earlier is not None and earlier.enclosure != stepper.enclosure == Enclosure():
            stepper.enclose(earlier.enclosure)
        self._check_options(stepper, options, earlier.options if earlier else NO_OPTIONS)
        if earlier is not None:
            stepper.take_over(earlier)
        self._attach(stepper)
        self._apply_options(options, stepper.options)

    def _set_options(self, options: StepOptions, before: StepOptions) -> None:
        self._check_options(self._stepper, options, before)
        self._apply_options(options, before)

    def _check_options(self, stepper: Stepper, options: StepOptions, before: StepOptions) -> None:
        stepper.check_overrides(self, options)
        if options is NO_OPTIONS and not any(map(stepper.overrides_of, groups_of(self))):
            return
        if not hasattr(self, "param_groups"):
            raise ValueError(f"{stepper.name} cannot take options, since it has no `param_groups`")
        if options.needs_norm:
            refuse_hidden_shards(stepper.name, [p for group in self.param_groups for p in group["params"]])
        if options is not NO_OPTIONS:
            refuse_differentiable(self)
        if bypasses_our_step(type(self)):
            raise ValueError(
                f"{stepper.name} never calls `super().step()`, which is what applies the options"
            )
        stepper.check_options(self, options)
        if in_backward := getattr(vars(self).get("_stepper"), "in_backward", None):
            in_backward.check_options(options)
        checkpoints.refuse_cast_state(self, stepper, options, before)

    def _apply_options(self, options: StepOptions, before: StepOptions) -> None:
        stepper = self._stepper
        stepper.configure(options)
        if stepper.spans_ranks and not (before.spans_parameters and stepper.team.has_stepped):
            zero.watch(self)
        if options.needs_norm and getattr(self, "grad_norm", None) is None:
            dtype, device = dtype_and_device(self, "grad_norm")
            self.grad_norm = torch.zeros((), dtype=dtype, device=device)
        if options.skip_nonfinite and getattr(self, "skipped_steps", None) is None:
            checkpoints.load_skips(self, self.param_groups)  # Torch may have loaded a count already.
        elif options.skip_nonfinite and not before.skip_nonfinite:
            checkpoints.put_skips(self.param_groups, int(self.skipped_steps))
        elif before.skip_nonfinite and not options.skip_nonfinite:
            checkpoints.take_skips(self.param_groups)
        if (options.state_dtype, options.master_weights) != (before.state_dtype, before.master_weights):
            stepper.conform_state(self)
        followed = stepper.followed
        stepper.follow_groups(self)
        if stepper.followed != followed or (options is not before and options.state_keys - before.state_keys):
            stepper.reserve_state(self)

    def __getstate__(self) -> dict[str, Any]:
        skips = {"skipped_steps": self.skipped_steps} if "skipped_steps" in vars(self) else {}
        return super().__getstate__() | skips | {_SAVED_OPTIONS: self._stepper.options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stepper, was_fused = self._stepper, [g.get("fused") for g in vars(self).get("param_groups", ())]
        own = {key: value for key, value in state.items() if key not in ("_stepper", _SAVED_OPTIONS)}
        self._past_namesakes().__setstate__(own)
        # A checkpoint from another path must not silently turn our kernels off.
        if self._uncompiled is None or issubclass(self._uncompiled, SteppedOptimizer):
            for group in compress(self.param_groups, was_fused):
                group.update({"fused": True} | ({"foreach": None} if "foreach" in group else {}))
        options = StepOptions.of(state.get(_SAVED_OPTIONS, stepper.options))
        self._renew_stepper()  # The copy of a wrapper has only now got its inner optimizers.
        self._set_options(options, before=options)
        self._stepper.after_loading(self)

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(checkpoints.complete, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        loading = checkpoints.Loading()
        with (
            self.register_load_state_dict_pre_hook(loading.before),
            self.register_load_state_dict_post_hook(loading.after, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _renew_stepper(self) -> None:
        """Replaces the stepper if a patch on the step, or an inner optimizer, has come or gone."""
        stepper = self._stepper
        if stepper.is_current is not None and not stepper.is_current(self):
            self._replace_stepper(stepper.settings, stepper.options)

    def _prepare_step(self) -> None:
        self._renew_stepper()
        if zero.hooks:
            zero.stop_watching(self)

    def _step_untraced(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiled: bool) -> Any:
        attributes = self.__dict__
        attributes["_opt_called"] = True  # Schedulers look for it.
        try:
            self._prepare_step()
            # Torch's wrapper costs more than a small model's whole update, so it runs only when it has work.
            has_hooks = self._stepper.runs_hooks and (core.has_step_hooks(self) or core.profiler_is_on())
            if self._stepper.outer_step is not None:
                step = _STEP_WITH_HOOKS[is_compiled] if has_hooks else _STEP_ALONE[is_compiled]
                return self._stepper.outer_step(partial(step, self, *args, **kwargs))
            if has_hooks:
                return _STEP_WITH_HOOKS[is_compiled](self, *args, **kwargs)
            if args or kwargs or self._stepper.in_backward is not None:
                return _STEP_ALONE[is_compiled](self, *args, **kwargs)
            return self._stepper.step(self, is_compiled)
        except BaseException:
            # GradScaler would leave these behind, and square the scale at the next step.
            if "found_inf" in attributes:
                del attributes["found_inf"]
                attributes.pop("grad_scale", None)
            raise


def bypasses_our_step(cls: type) -> bool:
    """Whether it derives from one of our classes, but has a `step` that never calls the inherited one."""
    return not getattr(cls, "_has_own_step", True) and not stepping_methods(cls)


def stepper_of(optimizer: object) -> Stepper | None:
    """None unless it has been compiled or is of one of our classes."""
    return optimizer._stepper if isinstance(optimizer, SteppedOptimizer) else None


def options_of(optimizer: object) -> StepOptions:
    return optimizer._stepper.options if isinstance(optimizer, SteppedOptimizer) else NO_OPTIONS


@core.never_traced
def set_options(optimizer: Optimizer, **options: Unpack[OptionKeywords]) -> None:
    """Changes the options that are named. A new `max_grad_norm` or `ema_decay` compiles nothing."""
    optimizer = unwrapped(optimizer)
    if not isinstance(optimizer, SteppedOptimizer):
        raise TypeError(f"{type(optimizer).__name__} is neither compiled nor one of optim_compile's classes")
    before = optimizer._stepper.options
    optimizer._set_options(before.changed(options), before)
