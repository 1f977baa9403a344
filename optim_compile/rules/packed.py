"""Rules whose state is stored in 8 bits, or whose weights are stored in two parts.

The update itself knows nothing of that. It is an inner rule that gets float32 tensors, which a kernel unpacks
in its registers, and an eager path in temporaries. `lowerings/ir/packing.py` describes the formats.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters.distributed import like_shard, local
from optim_compile.lowerings.ir import packing

from .options import MASTER_KEYS, REMAINDER
from .rule import Buffer, Counter, Packing, Rule, Variant

# A smaller tensor has too few bytes to matter, and is often a bias or a norm's gain.
LEAST_CODED_SIZE = 4096
_CODE_DTYPES = {"signed": torch.int8, "unsigned": torch.uint8}


def scale_key(key: str) -> str:
    return f"{key}_scale"


def code_of(rule: Rule, item: Buffer) -> str | bool | None:
    """`in_8_bits`, which a pair of moments need not declare. None if nothing tells."""
    if item.in_8_bits is not None or item.per != "element":
        return item.per == "element" and item.in_8_bits
    if item.square_of:
        return "unsigned"
    return "signed" if any(getattr(other, "square_of", None) == item.key for other in rule.state) else None


def warn_of_undeclared(rule: Rule) -> None:
    """Only a rule's author knows whether a buffer holds weights, or a sum that only grows."""
    if keys := [item.key for item in rule.state if isinstance(item, Buffer) and code_of(rule, item) is None]:
        warnings.warn(
            f"`state_dtype=torch.int8` leaves {', '.join(map(repr, keys))} in float32. Give each "
            '`Buffer` `in_8_bits="signed"` or `"unsigned"` to change that, or `False` to keep it.',
            stacklevel=2,
        )


def coded_keys(variant: Variant) -> tuple[str, ...]:
    buffers = (item for item in variant.buffers if not variant.flags.get(item.wide_if or ""))
    return tuple(item.key for item in buffers if code_of(variant.rule, item))


def _always(dtype: torch.dtype, param_dtype: torch.dtype) -> torch.dtype:
    return dtype


def _start_master(param: Tensor, position: int) -> Tensor:
    if MASTER_KEYS[param.dtype] == REMAINDER:
        return torch.zeros_like(param, dtype=packing.REMAINDER_DTYPE)
    return param.detach().float()


def packed(inner: Rule, coded: tuple[str, ...], master: str | None) -> Rule:
    state: list[Counter | Buffer] = []
    for item in inner.state:
        if isinstance(item, Buffer) and item.key in coded:
            codes, scales = _CODE_DTYPES[str(code_of(inner, item))], packing.SCALE_DTYPE
            state.append(replace(item, dtype=partial(_always, codes)))
            state.append(
                Buffer(scale_key(item.key), when=item.when, per="block", dtype=partial(_always, scales))
            )
        else:
            state.append(item)
    if master is not None:
        dtype = packing.REMAINDER_DTYPE if master == REMAINDER else torch.float32
        state.append(Buffer(master, dtype=partial(_always, dtype), start=_start_master))
    return replace(inner, state=tuple(state), packing=Packing(inner, coded, master))


def is_coded(state: Mapping[str, Any], key: str) -> bool:
    return getattr(state.get(key), "dtype", None) in packing.TOP_CODES and scale_key(key) in state


def decoded(state: Mapping[str, Any], key: str) -> Tensor:
    return like_shard(state[key], packing.decode(local(state[key]), state[scale_key(key)]))


def encoded(key: str, values: Tensor | None, param: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """New state, laid out as the parameter is. Without `values` it is zero. Each shard has its own scales."""
    codes = torch.zeros_like(param, dtype=dtype)
    scales = local(codes).new_zeros(packing.block_count(local(codes).numel()), dtype=packing.SCALE_DTYPE)
    if values is not None:
        packing.encode(local(values).to(scales.device), local(codes), scales)
    return {key: codes, scale_key(key): scales}


def without_codes(rule: Rule, state: dict[str, Any]) -> dict[str, Any]:
    """The state as a checkpoint holds it. That depends on neither its layout nor how it is sharded."""
    scales = {scale_key(item.key): item.key for item in rule.state if scale_key(item.key) in state}
    scales = {scale: key for scale, key in scales.items() if all(item.key != scale for item in rule.state)}
    if not scales:
        return state
    values = {key: decoded(state, key) for key in scales.values() if is_coded(state, key)}
    return {key: values.get(key, value) for key, value in state.items() if key not in scales}


def master_of(param: Tensor, state: Mapping[str, Any]) -> Tensor:
    """A float32 copy of a half-precision weight, with all that the state keeps of it."""
    rest = state.get(MASTER_KEYS[param.dtype])
    if rest is None:
        return param.detach().float()
    return like_shard(param, packing.joined(local(param).detach(), local(rest)))
