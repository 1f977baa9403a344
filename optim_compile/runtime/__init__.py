"""Runs a rule as kernels: checks the tensors, fills the tables, builds, caches and launches."""
