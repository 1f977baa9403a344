"""Prints a program as Triton."""
