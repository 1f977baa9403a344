"""Built kernels on disk. An entry is an artifact and a manifest that holds the artifact's checksum."""

import atexit
import hashlib
import json
import os
import shutil
import stat
import tempfile
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from optim_compile.errors import FallbackWarning

Manifest = dict[str, Any]
Build = Callable[[Path], Manifest]  # writes the artifact to the path


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(
        os.path.expanduser(os.environ.get("OPTIM_COMPILE_CACHE") or f"{base}/optim_compile")
    ).absolute()


def _ensure_private(folder: Path) -> None:
    """What lies in the folder is run as code, so nobody else may be able to write there."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (
        status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ):
        raise PermissionError("another user can write to it")


def _checksum(artifact: Path, manifest: Manifest) -> str:
    return hashlib.sha256(artifact.read_bytes() + json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _read(artifact: Path) -> Manifest | None:
    try:
        checksum, manifest = json.loads(artifact.with_suffix(".json").read_bytes())
        return manifest if checksum == _checksum(artifact, manifest) else None
    except (OSError, ValueError, TypeError):
        return None


def _fetch_from(folder: Path, name: str, build: Build) -> tuple[Path, Manifest]:
    _ensure_private(folder)
    artifact = folder / name
    if (manifest := _read(artifact)) is not None:
        return artifact, manifest
    with FileLock(artifact.with_suffix(".lock")):
        if (manifest := _read(artifact)) is None:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                draft = Path(scratch, name)
                manifest = build(draft)
                draft.with_suffix(".json").write_text(json.dumps([_checksum(draft, manifest), manifest]))
                draft.replace(artifact)
                draft.with_suffix(".json").replace(artifact.with_suffix(".json"))
    return artifact, manifest


@cache
def _folder_for_this_process() -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="optim_compile_")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child leaves the folder to its parent.
            shutil.rmtree(folder, ignore_errors=True)

    return folder


_unusable: set[Path] = set()


def fetch(name: str, build: Build) -> tuple[Path, Manifest]:
    """The entry called `name`, built first if it is missing or damaged."""
    # The configured folder may be shared, as /tmp is; the one inside it is ours.
    folder = cache_folder() / "kernels"
    if folder not in _unusable:
        try:
            return _fetch_from(folder, name, build)
        except OSError as error:
            _unusable.add(folder)
            warnings.warn(
                f"cannot use the kernel cache at {folder} ({error}), so every process will compile again. "
                "Set OPTIM_COMPILE_CACHE to a folder of your own.",
                FallbackWarning,
                stacklevel=2,
            )
    return _fetch_from(_folder_for_this_process(), name, build)
