"""Time and memory of the first AdamW step, each sample in a new process, interleaved."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import optim_compile as oc
from optim_compile.tools.measuring.parameter_sets import shapes_of

WAYS = {
    "stock torch.compile": lambda params: torch.compile(torch.optim.AdamW(params, foreach=True).step),
    "optim_compile.compile": lambda params: oc.compile(torch.optim.AdamW(params), strict=True).step,
    "fused=True": lambda params: oc.AdamW(params, fused=True).step,
    "torch.compile on ours": lambda params: torch.compile(oc.AdamW(params).step, fullgraph=True),
}
# (way, parameter set, state allocated beforehand, warm cache)
CASES = [
    *((way, "resnet50", False, False) for way in WAYS),
    *(
        (way, name, True, warm)
        for way in ("optim_compile.compile", "fused=True")
        for name, warm in (("rl", False), ("lora", False), ("resnet50", True))
    ),
]


def _status(field: str) -> int:
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) * 1024 for line in file if line.startswith(field))


def measure(way: str, shapes: list[list[int]], preallocated: bool) -> dict[str, float]:
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    torch.optim.SGD(params)  # The first optimizer of any kind imports Dynamo.
    start = time.perf_counter()
    step = WAYS[way](params)
    elapsed = time.perf_counter() - start
    for param in params if preallocated else ():
        moments = {key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq")}
        step.__self__.state[param] = {"step": torch.tensor(0.0), **moments}
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # This resets the peak.
    resident, mapped, start = _status("VmRSS"), _status("RssFile"), time.perf_counter()
    step()
    elapsed += time.perf_counter() - start
    step()
    # Pages of torch's own shared libraries that the step was the first to run are not its memory.
    added = _status("VmHWM") - resident - (_status("RssFile") - mapped)
    return {"seconds": elapsed, "memory": added / sum(param.nbytes for param in params)}


def sample(way: str, name: str, preallocated: bool, warm: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        caches = {
            "OPTIM_COMPILE_CACHE": folder,
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
            "TMPDIR": folder,
        }
        for _ in range(2 if warm else 1):
            job = json.dumps([way, shapes_of(name), preallocated])
            command = [sys.executable, __file__, "--measure"]
            output = subprocess.check_output(command, input=job, text=True, env=os.environ | caches)
        return json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(*json.load(sys.stdin))))
        return
    rounds = [[sample(*case) for case in CASES] for _ in range(args.rounds)]
    seconds = [statistics.median(result["seconds"] for result in results) for results in zip(*rounds)]
    print("| way | set | cache | state | seconds | stock / this | added peak memory / parameters |")
    print("|---" * 7 + "|")
    for (way, name, preallocated, warm), median, results in zip(CASES, seconds, zip(*rounds)):
        cells = [way, name, "warm" if warm else "cold", "allocated before" if preallocated else "included"]
        cells += [f"{median:.3g}", f"{seconds[0] / median:.3g}" if name == "resnet50" else ""]
        cells.append(f"{statistics.median(result['memory'] for result in results):.2%}" if warm else "")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
