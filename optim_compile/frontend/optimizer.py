"""What every optimizer whose `step` is ours has in common: its runtime, hooks, options and copies."""

import inspect
from collections.abc import Callable
from itertools import compress
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Unpack

from optim_compile.adapters import core, distributed
from optim_compile.adapters.tracing import is_faking
from optim_compile.ranks.hidden_shards import refuse_hidden_shards
from optim_compile.ranks.team import Team
from optim_compile.rules.options import NO_OPTIONS, OptionKeywords, StepOptions
from optim_compile.step import blank_averages
from optim_compile.step.kernel_path import Options
from optim_compile.step.readings import dtype_and_device

from . import checkpoints, zero
from .graph.declarations import is_whole_function
from .wrappers import unwrapped

Closure = Callable[[], Any]
DIFFERENTIABLE_WITH_OPTIONS = "clipping, skipping, averaging and narrow state do not support `differentiable`"


def loss_of(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def _with_hooks(compiled: bool) -> Callable[..., Any]:
    """Hooks see the arguments of `step`, so `compiled` cannot be one."""
    return Optimizer.profile_hook_step(lambda self, *a, **k: self._run_step(compiled, *a, **k))


_RUN_WITH_HOOKS = {compiled: _with_hooks(compiled) for compiled in (False, True)}


def opaque_step(self: "ManagedStep", *args: Any, **kwargs: Any) -> Any:
    """Takes one optimization step, and returns what `closure` returns if one is given."""
    if not torch.compiler.is_dynamo_compiling():
        return self._step_untraced(args, kwargs, self._compile_options is not None)
    if not args and not kwargs and is_whole_function():
        return torch.ops.optim_compile.step(self._runtime.handle)
    return step_outside_graph(self, args, kwargs, True)


class ManagedStep(Optimizer):
    # Set on the classes that `compile` makes.
    _compile_options: ClassVar[Options | None] = None
    # False if another `step` calls ours: torch runs the hooks around that one.
    _runs_hooks: ClassVar[bool]
    _runtime: Any
    _team: Team
    _opt_called: bool
    _step_options: StepOptions = NO_OPTIONS
    # Only with the options that give them.
    grad_norm: Tensor
    skipped_steps: Tensor

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        self._attach_runtime()
        return self

    def __init__(self, params: Any, defaults: dict[str, Any], **options: Unpack[OptionKeywords]) -> None:
        self._past_namesakes().__init__(params, defaults)
        self._set_options(self._step_options.changed(options))

    def _past_namesakes(self) -> Any:
        """`super()`, less the `torch.optim` classes that ours derive from only to pass `isinstance`."""
        later = type(self).__mro__[type(self).__mro__.index(ManagedStep) :]
        namesakes = [cls for cls in later if Optimizer in cls.__bases__ and cls in vars(torch.optim).values()]
        return super(namesakes[-1] if namesakes else ManagedStep, self)

    @classmethod
    def _adopt_step(cls, step: Callable[..., Any], written: Callable[..., Any]) -> None:
        """Gives the class its own copy of `step`, which presents itself as `written`."""
        own = core.copy_of_step(step, cls)
        own.__doc__, own.__signature__ = written.__doc__ or step.__doc__, inspect.signature(written)
        cls.step = own  # type: ignore[method-assign]

    @classmethod
    def _keeps_step_of(cls, mixin: type) -> bool:
        is_first = mixin in cls.__bases__ and "step" not in vars(cls)
        return is_first or core.is_step_code(getattr(cls.step, "__code__", None))

    def _make_runtime(self) -> Any:
        raise NotImplementedError

    def _run_step(self, compiled: bool, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _uses_kernels(self, compiled: bool) -> bool:
        is_asked = compiled or any(group.get("fused") for group in self.param_groups)
        return is_asked and not self.defaults.get("differentiable") and not is_faking()

    def _attach_runtime(self) -> None:
        from optim_compile.adapters import dynamo

        dynamo.trace_as_plain_object(type(self))
        vars(self)["_runtime"] = self._make_runtime()
        vars(self).setdefault("_team", Team())
        zero.join(self, distributed.constructing_zero())

    @classmethod
    def _refuse(cls, options: StepOptions) -> None:
        """Raises for an option that this kind of step cannot honour."""
        if options.changes_storage:
            raise ValueError(
                f"{cls.__name__} has no rule, so it cannot take `state_dtype` or `stochastic_rounding`"
            )

    def _set_options(self, options: StepOptions) -> None:
        if options.needs_norm:
            params = [param for group in self.param_groups for param in group["params"]]
            refuse_hidden_shards(type(self).__name__, params)
        if options != NO_OPTIONS and getattr(self, "defaults", {}).get("differentiable"):
            raise ValueError(DIFFERENTIABLE_WITH_OPTIONS)
        self._refuse(options)
        attributes, before = vars(self), self._step_options
        checkpoints.refuse_cast_state(self, options, before)
        # Our own classes learn of ZeRO when it constructs them.
        is_foreign = not issubclass(getattr(self, "_uncompiled", ManagedStep), ManagedStep)
        if is_foreign and options.spans_parameters and not self._step_options.spans_parameters:
            zero.watch(self)
        if options != before:
            attributes["_step_options"] = options
        if options.needs_norm and "grad_norm" not in attributes:
            dtype, device = dtype_and_device(self, "grad_norm")
            attributes["grad_norm"] = torch.zeros((), dtype=dtype, device=device)
        if options.skip_nonfinite and "skipped_steps" not in attributes:
            checkpoints.load_skips(self, self.param_groups)  # torch may have loaded a count already
        elif options.skip_nonfinite and not before.skip_nonfinite:
            checkpoints.put_skips(self.param_groups, int(self.skipped_steps))
        elif before.skip_nonfinite and not options.skip_nonfinite:
            checkpoints.take_skips(self.param_groups)
        self._configure(options, before)
        if options.state_keys - before.state_keys:
            self._reserve_state()

    def _configure(self, options: StepOptions, before: StepOptions) -> None:
        """Follows a change of the options."""

    def _reserve_state(self) -> None:
        """Adds what the options keep to state that exists, so that a checkpoint has a place to load it."""
        if self._step_options.ema_decay is not None:
            blank_averages.reserve_averages(self)
            blank_averages.look_for_blanks(self)

    def _take_buffers(self, param: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
        """Removes the buffers that are not kept in their parameter's dtype, and returns them in their own."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        attributes = vars(self)
        own = {name: attributes[name] for name in ("_step_options", "skipped_steps") if name in attributes}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        was_fused = [group.get("fused") for group in vars(self).get("param_groups", ())]
        self._past_namesakes().__setstate__({key: value for key, value in state.items() if key != "_runtime"})
        # A checkpoint from another path must not silently turn our kernels off.
        if not hasattr(self, "_uncompiled") or issubclass(self._uncompiled, ManagedStep):
            for group in compress(self.param_groups, was_fused):
                group.update({"fused": True} | ({"foreach": None} if "foreach" in group else {}))
        self._set_options(self._step_options)
        if self._step_options.ema_decay is not None:
            blank_averages.look_for_blanks(self)

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(checkpoints.save_skips, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        loading = checkpoints.Loading()
        with (
            self.register_load_state_dict_pre_hook(loading.before),
            self.register_load_state_dict_post_hook(loading.after, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _step_untraced(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: bool) -> Any:
        attributes = vars(self)
        attributes["_opt_called"] = True  # schedulers look for it
        try:
            # Torch's wrapper costs more than a small model's whole update, so it runs only when it has work.
            if self._runs_hooks and (core.has_step_hooks(self) or core.profiler_is_on()):
                return _RUN_WITH_HOOKS[compiled](self, *args, **kwargs)
            return self._run_step(compiled, *args, **kwargs)
        except BaseException:
            # GradScaler would leave these behind, and square the scale at the next step.
            if "found_inf" in attributes:
                del attributes["found_inf"]
                attributes.pop("grad_scale", None)
            raise


@core.never_traced
def step_outside_graph(
    optimizer: ManagedStep, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: bool
) -> Any:
    return optimizer._step_untraced(args, kwargs, compiled)


@core.never_traced
def set_options(optimizer: Optimizer, **options: Unpack[OptionKeywords]) -> None:
    """Changes the options that are named. A new `max_grad_norm` or `ema_decay` compiles nothing."""
    optimizer = unwrapped(optimizer)
    if not isinstance(optimizer, ManagedStep):
        raise TypeError(f"{type(optimizer).__name__} is neither compiled nor one of optim_compile's classes")
    optimizer._set_options(optimizer._step_options.changed(options))
