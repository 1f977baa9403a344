"""DDP, ZeRO, FSDP2 and other DTensors, on two gloo ranks. The cases are in on_two_ranks.py."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import on_two_ranks
import torch
import torch.distributed.checkpoint as dcp
import two_ranks as example
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import optim_compile as oc


def run_on_two_ranks(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(example.__file__).parent),
    }
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [sys.executable, *launcher, on_two_ranks.__file__, str(folder)]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    outcomes = [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]
    failures = [f"{name}: {error}" for outcome in outcomes for name, error in outcome.items() if error]
    assert not failures, "\n".join(failures)
    assert result.returncode == 0, result.stderr[-5000:]
    assert [list(outcome) for outcome in outcomes] == [list(on_two_ranks.CASES)] * 2


def test_every_case_on_two_ranks_and_then_their_checkpoint_on_one(tmp_path):
    """One test, because starting the ranks takes longer than most cases."""
    run_on_two_ranks(tmp_path)
    model = example.make_model()
    optimizer = oc.compile(torch.optim.AdamW(model.parameters()), **on_two_ranks.NARROW)
    loaded = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    dcp.load(loaded, checkpoint_id=tmp_path / "checkpoint", no_dist=True)
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    actual = {
        "weights": on_two_ranks.weights(model),
        "states": [optimizer.state[p] for p in model.parameters()],
    }
    torch.testing.assert_close(actual, torch.load(tmp_path / "whole0.pt"), rtol=0, atol=0)
    assert optimizer.skipped_steps.item() == 1 and optimizer.param_groups[0]["lr"] == 0.01
    on_two_ranks.train(model, optimizer, [4], ranks=[0, 1])
