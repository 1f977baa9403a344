"""Time of a Muon step and of an L-BFGS iteration on the CPU: ours and torch's, interleaved in one run."""

import argparse
import time
from collections.abc import Callable

import torch
from torch.nn import Parameter

import optim_compile as oc
from optim_compile.tools.measuring.parameter_sets import shapes_of
from optim_compile.tools.measuring.timing import Timer, interleaved_medians, seconds_of

TRANSFORMER = shapes_of("matrices")
# A vector of GPT-2 takes half a gigabyte, and an optimizer holds about a dozen besides its history.
HISTORIES = [("rl", 10), ("rl", 100), ("mobilenet", 20), ("resnet50", 10), ("gpt2", 2)]
ITERATIONS = 4


def steps_of(name: str) -> dict[str, Callable[..., Callable[..., object]]]:
    stock, ours = getattr(torch.optim, name), getattr(oc, name)
    return {
        "torch eager": lambda *args, **options: stock(*args, **options).step,
        "torch compiled": lambda *args, **options: torch.compile(stock(*args, **options).step),
        "our eager": lambda *args, **options: ours(*args, **options).step,
        "our fused": lambda *args, **options: ours(*args, fused=True, **options).step,
    }


def muon_timer(make_step: Callable[..., Callable[..., object]]) -> Timer:
    params = [Parameter(torch.randn(shape)) for shape in TRANSFORMER]
    for param in params:
        param.grad = torch.randn_like(param)
    step = make_step(params)
    return lambda: [seconds_of(step, params[0].device) for _ in range(4)][1:]


class Quadratic:
    """A quadratic with curvatures from 1 to 10,000, which no run here gets to the bottom of."""

    def __init__(self, name: str) -> None:
        self.params = [Parameter(torch.empty(shape)) for shape in shapes_of(name)]
        longest = max(param.numel() for param in self.params)
        curvatures = 10 ** (4 * torch.rand(longest))
        self._curvatures = [curvatures[: param.numel()].view_as(param) for param in self.params]
        for param in self.params:
            param.grad = torch.empty_like(param)
        self.seconds = 0.0

    @torch.no_grad()
    def reset(self) -> None:
        for param in self.params:
            param.fill_(1)

    @torch.no_grad()
    def __call__(self) -> float:
        start, loss = time.perf_counter(), 0.0
        for param, curvature in zip(self.params, self._curvatures):
            torch.mul(param, curvature, out=param.grad)
            loss += param.view(-1).dot(param.grad.view(-1)).item() / 2
        self.seconds += time.perf_counter() - start
        return loss


def lbfgs_timer(
    make_step: Callable[..., Callable[..., object]], objective: Quadratic, history: int, search: str
) -> Timer:
    """Each turn makes its optimizer anew and fills the history, since two would not fit in memory."""

    def turn() -> list[float]:
        objective.reset()
        line_search_fn = None if search == "none" else search
        step = make_step(
            objective.params,
            max_iter=ITERATIONS,
            max_eval=99,
            history_size=history,
            line_search_fn=line_search_fn,
        )
        for _ in range((history + 2) // ITERATIONS + 1):
            step(objective)
        samples: list[float] = []
        while len(samples) < 5 and sum(samples) < 0.1:
            objective.seconds, start = 0.0, time.perf_counter()
            step(objective)
            samples.append((time.perf_counter() - start - objective.seconds) / ITERATIONS)
        return samples

    return turn


def report(title: str, timers: dict[str, Timer], labels: list[str], rounds: int) -> None:
    times = interleaved_medians(timers, rounds)
    best = min(value for label, value in times.items() if label.startswith("torch"))
    cells = dict.fromkeys(labels, "")
    for label, value in times.items():
        cells[label] = f"{value * 1e3:.4g}" + (f" ({best / value:.2f}x)" if label.startswith("our") else "")
    print(f"| {title} | {' | '.join(cells.values())} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases, paths = ["muon", *dict(HISTORIES)], list(steps_of("Muon"))
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--skip", nargs="+", choices=paths[1:], default=[])
    parser.add_argument("--search", choices=["strong_wolfe", "none"], default="strong_wolfe")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    labels = [label for label in paths if label not in args.skip]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, median ms (against torch's best)\n")
    print(f"| case | {' | '.join(labels)} |\n{'|---' * (len(labels) + 1)}|")
    if "muon" in args.cases:
        timers = {label: muon_timer(steps_of("Muon")[label]) for label in labels}
        report(f"Muon, {len(TRANSFORMER)} matrices", timers, labels, args.rounds)
    # Dynamo leaves torch's LBFGS eager on purpose.
    uncompiled = [label for label in labels if label != "torch compiled"]
    for name, history in HISTORIES:
        if name in args.cases:
            objective = Quadratic(name)
            timers = {
                label: lbfgs_timer(steps_of("LBFGS")[label], objective, history, args.search)
                for label in uncompiled
            }
            report(f"LBFGS, {name}, history {history}", timers, labels, args.rounds)


if __name__ == "__main__":
    main()
