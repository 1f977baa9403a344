"""Finds the C functions of torch, and of the libraries that it was linked with."""

import ctypes
from functools import cache

import torch


@cache
def torch_library() -> ctypes.CDLL:
    """A look-up in Python's extension module also searches the libraries that the module needs."""
    return ctypes.CDLL(torch._C.__file__)
