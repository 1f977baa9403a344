"""Turns the polyfills and the foreach lowerings on for every `torch.compile` in the process."""

import atexit
from contextlib import ExitStack

_patches: ExitStack | None = None


class Installation:
    """What `install` returns. Leaving a `with` block on it undoes that call, and no earlier one."""

    def __init__(self, patches: ExitStack | None) -> None:
        self._patches = patches

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._patches is not None and self._patches is _patches:
            uninstall()


def _patch_torch() -> ExitStack:
    # Imported here, so that naming `install` does not import Inductor.
    from optim_compile.lowerings.foreach.pass_adapter import foreach_lowerings
    from optim_compile.polyfills.autograd_adapter import changing_floats
    from optim_compile.polyfills.dynamo_adapter import scalar_maths, tensor_polyfills
    from optim_compile.runtime.fingerprint import package_digest

    with ExitStack() as patches:
        patches.enter_context(scalar_maths())
        patches.enter_context(tensor_polyfills())
        patches.enter_context(changing_floats())
        patches.enter_context(foreach_lowerings(cache_tag=package_digest()))
        return patches.pop_all()


def install() -> Installation:
    """Lets `torch.compile` take changing scalars without recompiling, and lower every foreach op.

    It applies to whatever is compiled from now on, until `uninstall()` or the end of a `with` block.
    A second call changes nothing.
    """
    from optim_compile.adapters.dynamo import compile_lock

    global _patches
    with compile_lock:
        if _patches is not None:
            return Installation(None)
        _patches = _patch_torch()
        # Left to the garbage collector, the patches would be undone after torch has been torn down.
        atexit.register(_patches.close)
        return Installation(_patches)


def uninstall() -> None:
    """Restores torch. Functions that are already compiled keep working."""
    from optim_compile.adapters.dynamo import compile_lock

    global _patches
    with compile_lock:
        if _patches is not None:
            patches, _patches = _patches, None
            atexit.unregister(patches.close)
            patches.close()
