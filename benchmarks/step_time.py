"""Time of a step on the CPU: our paths, torch's paths and the memory floor, interleaved in one run."""

import argparse
import inspect
from collections.abc import Callable

import torch

import optim_compile as oc
from optim_compile.measuring import timing
from optim_compile.measuring.floor import floor_of, traffic_of
from optim_compile.measuring.parameter_sets import SETS, shapes_of

NAMES = [
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Adagrad",
    "Adadelta",
    "ASGD",
]
OPTIONS = {"SGD": {"momentum": 0.9}}


class Parameters:
    """Two sets of gradients take turns, since in training they are rarely at the same address twice."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.params = [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes_of(name)]
        self._grads = [[torch.randn_like(param) for param in self.params] for _ in range(2)]
        self.turn = 0
        self.swap()

    def swap(self) -> None:
        self.turn ^= 1
        for param, grad in zip(self.params, self._grads[self.turn]):
            param.grad = grad


def contenders(name: str, data: Parameters, groups: list[str]) -> dict[str, Callable[[], object]]:
    stock, ours = getattr(torch.optim, name), getattr(oc, name)

    def make(cls: type, **path: bool) -> torch.optim.Optimizer:
        return cls(data.params, **OPTIONS.get(name, {}), **path)

    steps = {"torch loop": make(stock, foreach=False).step, "torch foreach": make(stock, foreach=True).step}
    if "eager" in groups:
        steps |= {"our loop": make(ours, foreach=False).step, "our foreach": make(ours, foreach=True).step}
    if "kernel" in groups:
        if "fused" in inspect.signature(stock).parameters:
            steps["torch fused"] = make(stock, fused=True).step
        compiled = oc.compile(make(stock), strict=True)
        compiled.step()
        steps |= {
            "floor": floor_of(traffic_of(compiled), torch.device("cpu")),
            "compile": compiled.step,
            "fused": make(ours, fused=True).step,
        }
        steps["torch.compile(ours)"] = torch.compile(make(ours).step, fullgraph=True)
    if "stock-compile" in groups:
        steps["torch compiled"] = torch.compile(make(stock, foreach=True).step)
    return steps


def medians(steps: dict[str, Callable[[], object]], data: Parameters, rounds: int) -> dict[str, float]:
    for step in [*steps.values()] * 3:
        data.swap()
        step()
    return timing.medians(steps, torch.device("cpu"), rounds, before_each=data.swap)


def row(times: dict[str, float]) -> dict[str, str]:
    cells = {}
    if "compile" in times:
        best = min((label for label in times if label.startswith("torch ")), key=times.__getitem__)
        slower = max(times["compile"], times["fused"])
        cells["best torch"] = f"{times[best] * 1e3:.4g} ({best.split()[1]})"
        cells |= {
            label: f"{times[label] * 1e3:.4g}"
            for label in ("floor", "compile", "fused", "torch.compile(ours)")
        }
        cells |= {"speed-up": f"{times[best] / slower:.2f}", "over floor": f"{slower / times['floor']:.2f}"}
    for path in ("loop", "foreach"):
        if f"our {path}" in times:
            cells[f"our {path} / torch's"] = f"{times[f'our {path}'] / times[f'torch {path}']:.2f}"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    groups = ["kernel", "eager", "stock-compile"]
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--optimizers", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--paths", nargs="+", choices=groups, default=groups)
    parser.add_argument("--dtype", default="float32", choices=["float64", "float32", "bfloat16", "float16"])
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {args.dtype}, median ms\n")
    header = None
    for set_name in args.sets:
        for name in args.optimizers:
            torch.compiler.reset()
            data = Parameters(set_name, getattr(torch, args.dtype))
            times = medians(contenders(name, data, args.paths), data, args.rounds)
            cells = {"set": set_name, "optimizer": name} | row(times)
            if header is None:  # Markdown, a row at a time: a full run takes most of an hour
                header = f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|"
                print(header)
            print(f"| {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    main()
