"""A digest of this package's code, for the cache key."""

import hashlib
import sys
from functools import cache
from pathlib import Path

import torch

from optim_compile import lowerings, polyfills


@cache
def package_digest() -> str:
    digest = hashlib.sha256(f"{torch.__version__} {sys.version}".encode())
    for folder in (Path(__file__).parents[1], *map(Path, (*lowerings.__path__, *polyfills.__path__))):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
