"""DDP, ZeRO, FSDP2 and other DTensors, on two gloo ranks. The cases are in on_two_ranks.py."""

import on_two_ranks
import torch
import torch.distributed.checkpoint as dcp
import two_ranks as example
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import optim_compile as oc


def test_every_case_on_two_ranks_and_then_their_checkpoint_on_one(tmp_path):
    """One test, because starting the ranks takes longer than most cases."""
    on_two_ranks.CASES.check([on_two_ranks.__file__], tmp_path, ranks=2)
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

    model, optimizer = on_two_ranks.packed_run(is_sharded=False)
    on_two_ranks.load_checkpoint(model, optimizer, tmp_path / "nested", no_dist=True)
    masters, state = torch.load(tmp_path / "nested0.pt")
    torch.testing.assert_close(on_two_ranks.masters(optimizer, model), masters, rtol=0, atol=0)
    # Only the ranks have widened their remainders.
    torch.testing.assert_close(
        on_two_ranks.whole_state(optimizer), state, rtol=0, atol=1e-5, check_dtype=False
    )
    on_two_ranks.train_large(model, optimizer, [2], kernels=True)
