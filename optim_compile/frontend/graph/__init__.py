"""The step as one custom op in a `torch.compile` graph."""
