"""Takes one step of an optimizer, in kernels or eagerly."""
