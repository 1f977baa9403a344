"""Notes what `compile` does with an optimizer at each step, since a fault may come and go."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

from torch.optim import Optimizer

from optim_compile.frontend.optimizer import stepper_of
from optim_compile.recording.account import Account, Cause, Route
from optim_compile.recording.traced_stepper import TracedStepper
from optim_compile.step.stepper import Stepper, optimizer_of

from . import advice
from .findings import Fallback, Finding, Recompile, Refusal
from .locating import location_in
from .recompiles import ENDLESS, RecompileLog, settings_of
from .trial import Trial, innermost_steppers, names_of, params_of

_MOST_SETTLING_STEPS = 30
_UNDER_A_MODE = Cause("something watches each of its ops, such as a dispatch mode")


@dataclass
class _Sighting:
    step: int
    names: dict[str, None] = field(default_factory=dict)
    is_vague: bool = False  # If so, the stepper gave a reason, and did not say for which parameters.


def _finding(cause: Cause) -> Finding:
    return advice.on_fallback(cause.reason, location_in(cause.frames))


class _Routes:
    """The routes that one step without a rule has taken."""

    def __init__(self) -> None:
        self.latest: dict[Route, Account] = {}
        self.counts, self.refusals = Counter[Route](), Counter[Cause]()
        self.traced_steps: list[int] = []
        self.traces, self.is_settled = 0, True
        self.reason: str | None = None
        self.unreplayed_since: int | None = None

    @property
    def usual(self) -> Account:
        """A tie goes to the route that was first taken later, since a first step is the odd one."""
        return self.latest[max(reversed(self.counts), key=self.counts.__getitem__)]

    def add(self, step: int, stepper: TracedStepper) -> Cause | None:
        """Returns why the step ran eagerly, if that is worth a warning and no parameter is named for it."""
        tracer, account = stepper.tracer, stepper.tracer.account
        has_traced, has_warned = tracer.traces > self.traces, tracer.reason != self.reason
        self.traces, self.reason, self.latest[account.route] = tracer.traces, tracer.reason, account
        self.counts[account.route] += 1
        self.traced_steps += [step] * has_traced
        if account.refusal and step > 1:  # Creating the state may take anything.
            self.refusals[account.refusal] += 1
        is_refused = account.route is Route.AS_WRITTEN and account.refusal is not None
        self.unreplayed_since = None if account.route is Route.REPLAYED else self.unreplayed_since or step
        self.is_settled = account is self.usual and not has_traced and not (is_refused and not self.reason)
        if is_refused:
            return account.refusal if self.reason else None
        if account.route is Route.AS_WRITTEN and not account.would_lose and account is self.usual:
            return _UNDER_A_MODE
        return Cause(self.reason) if self.reason and has_warned and not account.eager_parameters else None


class Watch:
    """It reads only what the stepper keeps anyway, so it can follow a user's real run."""

    def __init__(self, optimizer: Optimizer, endless: int = ENDLESS) -> None:
        self._optimizer, self._log = optimizer, RecompileLog("compile", endless)
        self._settings, self._sightings = settings_of(optimizer), dict[Cause, _Sighting]()
        self.steps = 0
        self._routes: dict[Stepper, _Routes] = {}

    def note(
        self, step: int, cause: Cause, owner: Optimizer, positions: Collection[int] | None = None
    ) -> None:
        """Notes parameters of `owner` that ran eagerly. Without `positions`, any with a gradient may have."""
        sighting = self._sightings.setdefault(cause, _Sighting(step, is_vague=positions is None))
        params = params_of(owner)
        if positions is None:
            stepped = [at for at, param in enumerate(params) if param.grad is not None]
            positions = stepped or range(len(params))  # Some steps drop their gradients.
        # A wrapper may list an inner optimizer's parameters in another order, or not at all.
        names = {p: name for x in (owner, self._optimizer) for p, name in zip(params_of(x), names_of(x))}
        sighting.names.update({names[params[at]]: None for at in sorted(positions)})

    def _note_fallbacks(self, step: int, stepper: Stepper) -> None:
        owner = optimizer_of(stepper.handle)
        causes = {at: Cause(reason) for at, reason in stepper.eager_parameters.items()}
        general = Cause(stepper.eager_reason) if stepper.eager_reason else None
        since = step
        if isinstance(stepper, TracedStepper):
            routes = self._routes.setdefault(stepper, _Routes())
            causes, general = stepper.tracer.account.eager_parameters, routes.add(step, stepper)
            since = routes.unreplayed_since or step
        for cause in dict.fromkeys(causes.values()):
            self.note(step, cause, owner, [at for at, own in causes.items() if own == cause])
        if general:
            self.note(since, general, owner)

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

    def settle(
        self, trial: Trial, around: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> None:
        """Steps on until a step is a usual one, since `compile` takes a while to give up on tracing."""
        for _ in range(_MOST_SETTLING_STEPS):
            if all(routes.is_settled for routes in self._routes.values()):
                return
            with trial.next_step() as step, around(), self.step(trial.steps):
                step()

    @property
    def accounts(self) -> list[Account]:
        """It has the usual account of each step without a rule."""
        return [routes.usual for routes in self._routes.values()]

    @property
    def traces(self) -> int:
        return sum(routes.traces for routes in self._routes.values())

    def refusal(self) -> Refusal | None:
        """The commonest reason why no trace could stand in for the step's Python."""
        counts = sum((routes.refusals for routes in self._routes.values()), Counter[Cause]())
        for cause, steps in counts.most_common(1):
            is_usual = any(account.refusal for account in self.accounts)
            return Refusal(**vars(_finding(cause)), steps=None if is_usual else steps)
        return None

    def left_to_torch(self) -> list[Finding]:
        return [_finding(cause) for account in self.accounts for cause in account.torch_ops]

    def recompiles(self) -> list[Recompile]:
        found = self._log.findings()
        for routes in self._routes.values():
            for cause in routes.refusals:
                if advice.EVER_CHANGING in cause.reason:
                    value, change = "its step's path or numbers", "is new at nearly every step"
                    found.append(
                        Recompile(
                            **vars(_finding(cause)),
                            value=value,
                            change=change,
                            parameters=0,
                            steps=routes.traced_steps,
                            settles=False,
                            by="compile",
                        )
                    )
        return found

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
