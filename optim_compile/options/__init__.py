"""Clipping, skipping, averaging and narrow state, for any optimizer."""
