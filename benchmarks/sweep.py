"""Compiles every optimizer that five libraries export, and reports parity, routes, fused bytes and speed."""

import argparse
import contextlib
import importlib
import inspect
import io
import itertools
import json
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import optim_compile as oc
from optim_compile.adapters.traffic import ByteCounter
from optim_compile.frontend.optimizer import stepper_of
from optim_compile.runtime.observing import OBSERVER
from optim_compile.tools.harness.parity import Outcome, differences, outcome_of
from optim_compile.tools.harness.problem import MakeOptimizer, ToyProblem
from optim_compile.tools.harness.trial import Trial
from optim_compile.tools.measuring.timing import interleaved_medians, time_step

LIBRARIES = ["timm.optim", "pytorch_optimizer", "lion_pytorch", "schedulefree", "transformers.optimization"]
STEPS = 50
SHAPES = ((12, 8), (8,), (6, 4, 3, 3))
SETTLING_STEPS, COUNTED_STEPS = 9, 6
LONGEST_STEP_SECONDS = 0.5  # A class that is slower than this in eager is not measured at that size.
SIZES = {
    "one": ((12, 8),),
    "tiny": ((12, 8), (8,)) * 20,
    "medium": ((256, 256), (256,)) * 6,
    "large": ((768, 768), (768,), (384, 1536), (384,), (128, 128, 3, 3)),
}
PROBLEMS = [ToyProblem(SHAPES), ToyProblem(((12, 8), (8, 12))), ToyProblem(SHAPES, gradients="closure")]
# What a constructor may want in place of a list of parameters, and for an argument without a default.
ARRANGEMENTS: list[Callable[[list[torch.Tensor]], object]] = [
    list,
    lambda params: [{"params": [param], "use_muon": param.dim() > 1} for param in params],
    torch.optim.AdamW,
    torch.nn.ParameterList,
]
REQUIRED = {"lr": 1e-2, "base_optimizer": torch.optim.SGD, "num_data": 100, "num_iterations": 100}


def exported() -> dict[str, type]:
    found = {}
    for library in LIBRARIES:
        for name, cls in inspect.getmembers(importlib.import_module(library), inspect.isclass):
            if issubclass(cls, torch.optim.Optimizer) and cls.__module__.startswith(
                library.partition(".")[0]
            ):
                found.setdefault(cls, f"{library.partition('.')[0]}.{name}")
    return {name: cls for cls, name in found.items()}


def maker(cls: type, arrange: Callable[[list[torch.Tensor]], object] = list) -> MakeOptimizer:
    def make(params: list[torch.Tensor]) -> torch.optim.Optimizer:
        declared = list(inspect.signature(cls.__init__).parameters.values())[2:]
        needed = [p.name for p in declared if p.default is p.empty or repr(p.default).startswith("<required")]
        optimizer = cls(arrange(params), **{name: REQUIRED[name] for name in needed if name in REQUIRED})
        getattr(optimizer, "train", lambda: None)()
        return optimizer

    return make


def working_setup(cls: type) -> tuple[MakeOptimizer, ToyProblem, Outcome]:
    """The first way to use the class that trains in eager."""
    errors = []
    for problem, arrange in itertools.product(PROBLEMS, ARRANGEMENTS):
        try:
            return maker(cls, arrange), problem, problem.outcome(maker(cls, arrange), steps=STEPS)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def is_elementwise(func: Any) -> bool:
    name = func.overloadpacket.__name__.removeprefix("_foreach_").rstrip("_")
    twin = getattr(torch.ops.aten, name, None)
    tags = {tag for overload in (twin.overloads() if twin else ()) for tag in getattr(twin, overload).tags}
    is_reduction = name in ("max", "min") and func._overloadname != "other"
    return (torch.Tag.pointwise in tags and not is_reduction) or name in ("copy", "_to_copy", "fill", "zero")


class ElementwiseBytes(ByteCounter):
    """Counts the bytes of the elementwise ops that torch itself runs. As an observer, it ignores launches."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_elementwise(func):
            return super().__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))

    def launched(self, *launch: object) -> None:
        pass


def elementwise_bytes(trial: Trial) -> int:
    counter = ElementwiseBytes()
    token = OBSERVER.set(counter)
    try:
        for _ in range(COUNTED_STEPS):
            with trial.next_step() as step, counter:
                step()
    finally:
        OBSERVER.reset(token)
    return counter.bytes


def quick_trial(make: MakeOptimizer, problem: ToyProblem) -> Trial:
    """Its gradients take turns among three draws, since drawing large ones would take longer than a step."""
    trial, draws = problem.trial(make), []
    for step in range(3):
        trial.set_gradients(step)
        draws.append([param.grad for param in trial.params])

    def set_gradients(step: int) -> None:
        for param, grad in zip(trial.params, draws[step % len(draws)]):
            param.grad = grad.clone()

    trial.set_gradients = set_gradients
    return trial


def measure(make: MakeOptimizer, problem: ToyProblem, counts_bytes: bool) -> dict[str, Any]:
    """With default settings. The speed-up is eager's median step over the compiled one's, interleaved."""
    try:
        trials = {"eager": quick_trial(make, problem).train(1)}
        eager_seconds = time_step(trials["eager"])
    except Exception:  # The class does not take these shapes.
        return {}
    if eager_seconds > LONGEST_STEP_SECONDS:
        return {}
    trials["eager"].train(SETTLING_STEPS - 2)
    trials["compiled"] = quick_trial(lambda params: oc.compile(make(params)), problem).train(SETTLING_STEPS)
    found: dict[str, Any] = {}
    if counts_bytes:
        eager, left = map(elementwise_bytes, trials.values())
        found["share"] = round(1 - left / eager, 3) if eager else None
    for trial in trials.values():
        trial.schedule = None
    timers = {label: lambda trial=trial: [time_step(trial)] for label, trial in trials.items()}
    seconds = interleaved_medians(timers, rounds=min(max(int(0.2 / eager_seconds), 5), 61))
    speed_up = round(seconds["eager"] / seconds["compiled"], 2)
    return found | {"speed-up": speed_up, "route": route_of(trials["compiled"])}


def route_of(trial: Trial) -> str:
    stepper = stepper_of(trial.optimizer)
    return "wrapper" if stepper.inner_steppers(trial.optimizer) else stepper.tracer.account.route.value


def examine(cls: type, sizes: Sequence[str] = ()) -> dict[str, Any]:
    """Parity is checked with kernels forced, since the problem is too small for them to pay."""
    try:
        make, problem, eager = working_setup(cls)
    except Exception as error:
        return {"skipped": f"{type(error).__name__}: {error}"[:100]}
    exact = {}
    with contextlib.suppress(Exception):  # A class that does not run in float64 gets the plain tolerance.
        exact = problem.outcome(make, exact=True, steps=STEPS)
    try:
        compiled = problem.trial(lambda params: oc.compile(make(params), backend="cpp")).train(STEPS)
        wrong = differences(outcome_of(compiled), {"eager": eager}, exact, torch.float32)
        result = {"wrong": wrong, "route": route_of(compiled), "kernels": compiled.count_launches().kernels}
        is_slow = time_step(problem.trial(make).train(1)) > LONGEST_STEP_SECONDS / 25
        for size in set(sizes) & {"one"} if is_slow else sizes:
            shapes = [x for x in SIZES[size] if len(x) == 2 or any(len(own) != 2 for own in problem.shapes)]
            result[size] = measure(make, replace(problem, shapes=shapes), counts_bytes=size == "large")
    except Exception as error:
        return {"wrong": [f"{type(error).__name__}: {error}"[:300]], "route": "failed"}
    return result | {"refusal": str(stepper_of(compiled.optimizer).tracer.account.refusal or "")}


def summarise(results: dict[str, dict[str, Any]], sizes: Sequence[str]) -> None:
    ran = {name: result for name, result in results.items() if "skipped" not in result}
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for name, result in results.items():
        counts = Counter(exported=1)
        if name in ran:
            is_fused = (result.get("large", {}).get("share") or 0) >= 0.9
            counts.update(
                {"ran": 1, "wrong": bool(result["wrong"]), result["route"]: 1, "90% fused": is_fused}
            )
        for row in (name.partition(".")[0], "all"):
            totals[row].update(counts)
    for row, counts in totals.items():
        print(row, dict(counts))
    for size in sizes:
        ratios = sorted((x[size]["speed-up"], name) for name, x in ran.items() if x.get(size))
        median, slower = statistics.median(x for x, _ in ratios), [x for x in ratios if x[0] < 0.95]
        print(
            f"{size}: speed-up {ratios[0][0]} to {ratios[-1][0]}, median {median:.2f}; under 0.95: {slower}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as timm.Lion; default: all")
    parser.add_argument(
        "--sizes", nargs="*", choices=SIZES, default=list(SIZES), help="to time; default: all"
    )
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    results = {}
    for name, cls in exported().items():
        if not args.names or name in args.names:
            with contextlib.redirect_stdout(io.StringIO()):
                results[name] = examine(cls, args.sizes)
            print(name, json.dumps(results[name]), flush=True)
    summarise(results, args.sizes)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    raise SystemExit(any(result.get("wrong") for result in results.values()))


if __name__ == "__main__":
    main()
