"""What makes a stepper an `Optimizer`: hooks, checkpoints, wrappers and `torch.compile`."""
