"""The step during the backward pass, a bucket of gradients at a time."""
