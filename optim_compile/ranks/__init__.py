"""What a step needs when its parameters are divided among the ranks of `torch.distributed`."""
