"""Runs scripts in processes that have imported torch and Dynamo, but nothing of this package.

They are forked from one server, which saves seconds each. A script that needs a bare interpreter, or a hash
seed of its own, goes to `support.run_python`.
"""

import atexit
import multiprocessing
import os
import sys
import tempfile
import textwrap
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo"])


def _run(script, environment, folder):
    assert "optim_compile" not in sys.modules
    os.environ.clear()
    os.environ.update(environment)
    with open(Path(folder, "out"), "w") as sys.stdout, open(Path(folder, "err"), "w") as errors:
        os.dup2(errors.fileno(), 2)
        try:
            exec(textwrap.dedent(script), {"__name__": "__main__"})
        finally:
            atexit._run_exitfuncs()  # A forked child would skip them.


def run_together(scripts, **variables):
    """Returns what each printed. All must succeed. `variables` are added to their environment."""
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(tempfile.mkdtemp(dir=root)) for _ in scripts]
        processes = [
            _CONTEXT.Process(target=_run, args=(script, os.environ | variables, folder), daemon=True)
            for script, folder in zip(scripts, folders)
        ]
        for process in processes:
            process.start()
        for process, folder in zip(processes, folders):
            process.join(600)
            assert process.exitcode == 0, (folder / "err").read_text()
        return [(folder / "out").read_text() for folder in folders]


def run_warm(script, **variables):
    return run_together([script], **variables)[0]
