"""Time of an L-BFGS iteration on the CPU: ours and torch's, interleaved in one run."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import Parameter

import optim_compile as oc
from optim_compile.tools.measuring.parameter_sets import shapes_of
from optim_compile.tools.measuring.timing import Timer, interleaved_medians

# A vector of GPT-2 takes half a gigabyte, and an optimizer holds about a dozen besides its history.
HISTORIES = [("rl", 10), ("rl", 100), ("mobilenet", 20), ("resnet50", 10), ("gpt2", 2)]
ITERATIONS = 4
# Dynamo leaves torch's LBFGS eager on purpose, so it has no compiled path.
PATHS = {"torch eager": torch.optim.LBFGS, "our eager": oc.LBFGS, "our fused": partial(oc.LBFGS, fused=True)}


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
    make: Callable[..., torch.optim.LBFGS], objective: Quadratic, history: int, search: str
) -> Timer:
    """Each turn makes its optimizer anew and fills the history, since two would not fit in memory."""

    def turn() -> list[float]:
        objective.reset()
        line_search_fn = None if search == "none" else search
        step = make(
            objective.params,
            max_iter=ITERATIONS,
            max_eval=99,
            history_size=history,
            line_search_fn=line_search_fn,
        ).step
        for _ in range((history + 2) // ITERATIONS + 1):
            step(objective)
        samples: list[float] = []
        while len(samples) < 5 and sum(samples) < 0.1:
            objective.seconds, start = 0.0, time.perf_counter()
            step(objective)
            samples.append((time.perf_counter() - start - objective.seconds) / ITERATIONS)
        return samples

    return turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = list(dict(HISTORIES))
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--skip", nargs="+", choices=list(PATHS)[1:], default=[])
    parser.add_argument("--search", choices=["strong_wolfe", "none"], default="strong_wolfe")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    labels = [label for label in PATHS if label not in args.skip]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, median ms (against torch)\n")
    print(f"| case | {' | '.join(labels)} |\n{'|---' * (len(labels) + 1)}|")
    for name, history in HISTORIES:
        if name in args.cases:
            objective = Quadratic(name)
            timers = {label: lbfgs_timer(PATHS[label], objective, history, args.search) for label in labels}
            stock, *ours = interleaved_medians(timers, args.rounds).values()
            cells = [f"{stock * 1e3:.4g}", *(f"{own * 1e3:.4g} ({stock / own:.2f}x)" for own in ours)]
            print(f"| LBFGS, {name}, history {history} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
