"""Cases that every rank of a script runs in one order, and the test that starts such a script."""

import gc
import importlib
import json
import os
import socket
import subprocess
import sys
import traceback
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import shortcuts
import support
import torch
import torch.distributed as dist
import two_ranks as example

import optim_compile as oc

close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def torchrun(script, ranks):
    """Python's arguments for it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, script]


class Cases(dict):
    def register(self, *variants):
        def register(function):
            self.update({f"{function.__name__}[{v}]": partial(function, v) for v in variants})

        return register

    def run(self, folder):
        """On each rank."""
        warnings.simplefilter("error", oc.FallbackWarning)
        outcomes = {}
        for name, run in self.items():
            try:
                outcomes[name] = run()
            except BaseException:  # pytest's failures are no Exception
                outcomes[name] = traceback.format_exc()
            (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(outcomes))

    def run_forked(self, folder, ranks):
        """Forked ranks share the seconds that importing torch and Inductor takes."""
        shortcuts.install()
        importlib.import_module("optim_compile.lowerings.ir.tracing")
        gc.freeze()

        def run_rank(rank):
            timeout = timedelta(seconds=60)
            dist.init_process_group("gloo", f"file://{folder}/store", timeout, ranks, rank)
            self.run(folder)
            example.leave()

        torch.multiprocessing.start_processes(run_rank, nprocs=ranks, start_method="fork")

    def check(self, arguments, folder, ranks):
        """Runs Python with `arguments`, and asserts that every case passed on every rank."""
        environment = {
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(str(Path(m.__file__).parent) for m in (example, support)),
        }
        command = [sys.executable, *arguments, str(folder)]
        result = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=600
        )
        outcomes = [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]
        failures = [f"{name}: {error}" for outcome in outcomes for name, error in outcome.items() if error]
        assert not failures, "\n".join(failures)
        assert result.returncode == 0, result.stderr[-5000:]
        assert [list(outcome) for outcome in outcomes] == [list(self)] * ranks
