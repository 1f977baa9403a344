"""Time of the options, and of the optimizers that reduce or are sparse, beside the best that others offer."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from step_time import Parameters, medians

import optim_compile as oc
from optim_compile.measuring.parameter_sets import SETS

Steps = dict[str, Callable[[], object]]
MAX_NORM, DECAY = 1.0, 0.999


def clip_adamw_ema(data: Parameters, compiles: bool) -> tuple[Steps, Steps]:
    def recipe(**path: bool) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(data.params, **path)
        averages = [param.detach().clone() for param in data.params]

        @torch.no_grad()
        def step() -> None:
            torch.nn.utils.clip_grad_norm_(data.params, MAX_NORM, foreach=True)
            optimizer.step()
            torch._foreach_lerp_(averages, data.params, 1 - DECAY)

        return step

    def ours(**options: object) -> Callable[[], object]:
        optimizer = torch.optim.AdamW(data.params)
        return oc.compile(optimizer, strict=True, max_grad_norm=MAX_NORM, ema_decay=DECAY, **options).step

    theirs = {"torch fused": recipe(fused=True)}
    if compiles:
        theirs["torch compiled"] = torch.compile(recipe(foreach=True))
    return theirs, {"ours": ours(), "ours, bfloat16 state": ours(state_dtype=torch.bfloat16)}


def adafactor(data: Parameters, compiles: bool) -> tuple[Steps, Steps]:
    make = partial(torch.optim.Adafactor, data.params)
    theirs = {"torch loop": make(foreach=False).step, "torch foreach": make(foreach=True).step}
    return theirs, {
        "ours": oc.compile(make(), strict=True).step,
        "ours, eager": oc.Adafactor(data.params).step,
    }


def lamb(data: Parameters, compiles: bool) -> tuple[Steps, Steps]:
    from timm.optim import Lamb

    theirs = {
        "timm loop": Lamb(data.params, foreach=False).step,
        "timm foreach": Lamb(data.params, foreach=True).step,
    }
    if compiles:
        theirs["timm compiled"] = torch.compile(Lamb(data.params).step)
    return theirs, {"ours": oc.Lamb(data.params, fused=True).step, "ours, eager": oc.Lamb(data.params).step}


class Embedding(Parameters):
    """Tokens follow Zipf's law, so a gradient repeats its rows as a real one does."""

    def __init__(self, rows: int, width: int, tokens: int) -> None:
        table = torch.nn.Embedding(rows, width, sparse=True)
        self.params, self._grads, self.turn = [table.weight], [], 0
        frequencies = (1 / torch.arange(1, rows + 1))[torch.randperm(rows)]
        for _ in range(2):
            looked_up = table(torch.multinomial(frequencies, tokens, replacement=True))
            self._grads.append(torch.autograd.grad(looked_up, table.weight, torch.randn_like(looked_up)))
        self.swap()


def sparse(name: str, data: Parameters, compiles: bool) -> tuple[Steps, Steps]:
    make = partial(getattr(torch.optim, name), data.params)
    return {"torch": make().step}, {"ours": oc.compile(make(), strict=True).step}


DENSE = {"clip+AdamW+EMA": clip_adamw_ema, "Adafactor": adafactor, "Lamb": lamb}
SPARSE = {name: partial(sparse, name) for name in ("SparseAdam", "Adagrad", "SGD")}
EMBEDDINGS = {"gpt2": (50257, 768, 8192), "recommender": (2_000_000, 64, 16384), "small": (1000, 16, 64)}


def report(case: str, inputs: str, theirs: Steps, ours: Steps, data: Parameters, rounds: int) -> None:
    times = medians(theirs | ours, data, rounds)
    best = min(times[label] for label in theirs)
    cells = [f"{label} {times[label] * 1e3:.4g}" for label in theirs]
    cells += [f"{label} {times[label] * 1e3:.4g} ({best / times[label]:.2f}x)" for label in ours]
    print(f"| {case} | {inputs} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*DENSE, *SPARSE], default=[*DENSE, *SPARSE])
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["resnet50", "gpt2"])
    parser.add_argument("--no-stock-compile", action="store_true", help="it takes minutes for each row")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, median ms\n")
    for case in args.cases:
        for name in args.sets if case in DENSE else EMBEDDINGS:
            torch.compiler.reset()
            data = Parameters(name, torch.float32) if case in DENSE else Embedding(*EMBEDDINGS[name])
            report(case, name, *(DENSE | SPARSE)[case](data, not args.no_stock_compile), data, args.rounds)


if __name__ == "__main__":
    main()
