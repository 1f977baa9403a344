"""Compiles every optimizer that five libraries export, and reports parity, graphs, launches and speed."""

import argparse
import contextlib
import importlib
import inspect
import io
import itertools
import json
import statistics
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: TID251

import optim_compile as oc
from optim_compile.tools.harness.parity import Outcome, differences, outcome_of
from optim_compile.tools.harness.problem import MakeOptimizer, ToyProblem
from optim_compile.tools.measuring.timing import interleaved_medians, time_step

LIBRARIES = ["timm.optim", "pytorch_optimizer", "lion_pytorch", "schedulefree", "transformers.optimization"]
STEPS = 50
SHAPES = ((12, 8), (8,), (6, 4, 3, 3))
TIMED_SHAPES = ((256, 256), (256,)) * 6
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


class Elementwise(TorchDispatchMode):
    """Judges an eager run: whether each result depends only on the same element of its arguments."""

    verdict = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removeprefix("_foreach_").rstrip("_")
        twin = getattr(torch.ops.aten, name, None)
        tags = {
            tag for overload in (twin.overloads() if twin else ()) for tag in getattr(twin, overload).tags
        }
        moves_data = name in ("copy", "_to_copy", "fill", "zero", "detach", "alias", "set", "lift_fresh")
        makes_data = name.startswith(
            ("zeros", "ones", "full", "empty", "new_", "_record_function", "scalar_")
        )
        is_pointwise = torch.Tag.pointwise in tags and not (name in ("max", "min") and len(args) == 1)
        on_scalars = bool(args) and torch.is_tensor(args[0]) and args[0].dim() == 0
        self.verdict &= is_pointwise or moves_data or makes_data or on_scalars
        return func(*args, **(kwargs or {}))


def speed_up(make: MakeOptimizer, problem: ToyProblem) -> float:
    """Eager's median step over the compiled one's, interleaved, on a larger set than parity needs."""
    larger = replace(problem, shapes=TIMED_SHAPES)
    timers = {}
    for label, make_own in (("eager", make), ("compiled", lambda params: oc.compile(make(params)))):
        trial = larger.trial(make_own).train(8)
        trial.schedule = None
        timers[label] = lambda trial=trial: [time_step(trial)]
    seconds = interleaved_medians(timers, rounds=9)
    return round(seconds["eager"] / seconds["compiled"], 2)


def examine(cls: type, timed: bool = False) -> dict[str, Any]:
    try:
        make, problem, eager = working_setup(cls)
    except Exception as error:
        return {"skipped": f"{type(error).__name__}: {error}"[:100]}
    exact = {}
    with contextlib.suppress(Exception):  # A class that does not run in float64 gets the plain tolerance.
        exact = problem.outcome(make, exact=True, steps=STEPS)
    judged, judge = problem.trial(make).train(1), Elementwise()
    for _ in range(12):
        with judged.next_step(follow_schedule=False) as step, judge:
            step()
    torch.compiler.reset()
    try:
        compiled = problem.trial(lambda params: oc.compile(make(params))).train(STEPS)
    except Exception as error:
        return {
            "elementwise": judge.verdict,
            "wrong": [f"{type(error).__name__}: {error}"[:300]],
            "settles": False,
        }
    wrong = differences(outcome_of(compiled), {"eager": eager}, exact, torch.float32)
    launches, tracer = compiled.count_launches(), compiled.tracer
    return {
        "elementwise": judge.verdict,
        "wrong": wrong,
        "graphs": tracer.graphs,
        "launches": launches.count,
        "settles": tracer.graphs <= 4 and 0 < launches.kernels <= launches.total <= 2,
        "speed-up": speed_up(make, problem) if timed and launches.kernels else None,
        "reason": tracer.reason,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as timm.Lion; default: all")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    results = {}
    for name, cls in exported().items():
        if not args.names or name in args.names:
            with contextlib.redirect_stdout(io.StringIO()):
                results[name] = examine(cls, timed=True)
            print(name, json.dumps(results[name]), flush=True)
    totals = Counter(exported=len(results))
    for result in (result for result in results.values() if "skipped" not in result):
        totals.update(ran=1, wrong=bool(result["wrong"]), elementwise=result["elementwise"])
        totals.update({"elementwise and settled": result["elementwise"] and result["settles"]})
        totals.update({"ran a kernel": isinstance(result.get("launches"), int)})
    print(dict(totals))
    for label, settles in (("settled", True), ("partly fused", False)):
        ratios = [r["speed-up"] for r in results.values() if r.get("speed-up") and r["settles"] == settles]
        if ratios:
            spread = f"{min(ratios)} to {max(ratios)}, median {statistics.median(ratios):.2f}"
            print(f"speed-up of the {len(ratios)} {label}: {spread}")
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    raise SystemExit(bool(totals["wrong"]))


if __name__ == "__main__":
    main()
