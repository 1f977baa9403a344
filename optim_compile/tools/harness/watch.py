"""Notes what `compile` does with an optimizer at each step, since a fault may come and go."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch.optim import Optimizer

from optim_compile.frontend.optimizer import stepper_of
from optim_compile.recording.account import Account, Cause, Route
from optim_compile.recording.traced_stepper import TracedStepper
from optim_compile.step.stepper import Stepper, optimizer_of

from . import advice
from .findings import Fallback, Finding, Recompile
from .locating import location_in
from .recompiles import ENDLESS, RecompileLog, settings_of
from .trial import innermost_steppers, names_of, params_of


@dataclass
class _Sighting:
    step: int
    names: dict[str, None] = field(default_factory=dict)
    is_vague: bool = False  # If so, the stepper gave a reason, and did not say for which parameters.


def _finding(cause: Cause) -> Finding:
    return advice.on_fallback(cause.reason, location_in(cause.frames))


class Watch:
    """It reads only what the stepper keeps anyway, so it can follow a user's real run."""

    def __init__(self, optimizer: Optimizer, endless: int = ENDLESS) -> None:
        self._optimizer, self._log = optimizer, RecompileLog("compile", endless)
        self._settings, self._sightings = settings_of(optimizer), dict[Cause, _Sighting]()
        self.steps = 0
        self.account: Account | None = None  # This is the latest step's, if it has no rule.
        self.refusal: Finding | None = None  # This is the first reason why no trace could stand in.

    def note(
        self, step: int, cause: Cause, owner: Optimizer, positions: Collection[int] | None = None
    ) -> None:
        """Notes parameters of `owner` that ran eagerly. Without `positions`, any with a gradient may have."""
        sighting = self._sightings.setdefault(cause, _Sighting(step, is_vague=positions is None))
        params = params_of(owner)
        if positions is None:
            # Some steps drop their gradients.
            positions = [at for at, param in enumerate(params) if param.grad is not None] or range(
                len(params)
            )
        # A wrapper may list an inner optimizer's parameters in another order, or not at all.
        names = dict(zip(params, names_of(owner))) | dict(
            zip(params_of(self._optimizer), names_of(self._optimizer))
        )
        sighting.names.update({names[params[at]]: None for at in sorted(positions)})

    def _note_fallbacks(self, step: int, stepper: Stepper) -> None:
        owner = optimizer_of(stepper.handle)
        causes = {at: Cause(reason) for at, reason in stepper.eager_parameters.items()}
        general = Cause(stepper.eager_reason) if stepper.eager_reason else None
        if isinstance(stepper, TracedStepper):
            account = self.account = stepper.tracer.account
            causes = account.eager_parameters
            if account.refusal:
                self.refusal = self.refusal or _finding(account.refusal)
            # The stepper remembers its warning, even once the step has kernels again.
            general = (account.refusal or general) if general and account.route is Route.AS_WRITTEN else None
        for cause in dict.fromkeys(causes.values()):
            self.note(step, cause, owner, [at for at, own in causes.items() if own == cause])
        if general:
            self.note(step, general, owner)

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        before, self._settings = self._settings, settings_of(self._optimizer)
        kernels = {each: each.kernel_count for each in innermost_steppers(stepper_of(self._optimizer))}
        yield
        self.steps += 1
        for stepper in innermost_steppers(stepper_of(self._optimizer)):
            if 0 < kernels.get(stepper, 0) < stepper.kernel_count and (rule := stepper.rule):
                self._log.add_kernel(number, ["maximize", *rule.flags, *rule.terms], before, self._settings)
            self._note_fallbacks(number, stepper)

    def recompiles(self) -> list[Recompile]:
        return self._log.findings()

    def fallbacks(self, fused: Collection[str] = ()) -> list[Fallback]:
        """`fused` are the parameters that a kernel is known to write."""
        found = []
        for cause, sighting in self._sightings.items():
            names = list(sighting.names)
            eager = [name for name in names if name not in fused] if sighting.is_vague else names
            finding = vars(_finding(cause))
            found.append(
                Fallback(**finding, parameters=eager or names, is_partial=not eager, step=sighting.step)
            )
        return found
