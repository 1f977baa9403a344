"""Lets Python run a step that no trace can stand in for, and holds its elementwise ops back to fuse them."""
