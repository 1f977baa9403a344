"""Loads the library that `native_source` describes, and finds the fields of a tensor that it reads."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .c_exports import torch_library
from .tracing import untraced

# These three are in the order of `Imports` and of `make_function`.
_FROM_PYTHON = """
    PyList_New PyList_Size PyList_GetItem PyList_SetItem PyList_Append PyDict_GetItem
    PyDict_GetItemWithError PyDict_Next PyDict_Size PyObject_GetAttr PyLong_FromLongLong PyLong_AsVoidPtr
    PyBytes_FromStringAndSize PyBytes_AsString PyObject_GetBuffer PyBuffer_Release PyTuple_Pack
    Py_IncRef Py_DecRef PyErr_Clear PyCFunction_NewEx PyType_IsSubtype
"""
_FROM_TORCH = "get_data_ptr get_sizes get_strides get_device_index dtype_element_size"
_FUNCTION_COUNT = 8
_GRAD = "grad"
_WORD = ctypes.sizeof(ctypes.c_void_p)
_LONGEST_OBJECT = 256  # In bytes. A search stops at its field, well before that.


@cache
def dtype_code(dtype: torch.dtype) -> int:
    return torch_library()[f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}"]()


def _keys_of(tensor: Tensor) -> int:
    """Torch's dispatch keys. They tell the device type, the layout, and whether it is a lazy view."""
    return torch._C._dispatch_keys(tensor).raw_repr()


@contextmanager
def _outside_modes(is_inference: bool = False) -> Iterator[None]:
    # Inside a custom op, the layer that shares version counters between views is switched off.
    with_views = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
    with untraced(), with_views, torch.inference_mode(is_inference):
        yield


def _example(device: torch.device | str = "cpu", is_inference: bool = False) -> Tensor:
    with _outside_modes(is_inference):
        return torch.empty(1, dtype=torch.float32, device=device)


@cache
def plain_keys(device: torch.device) -> int:
    """Those of an ordinary tensor on the device, apart from autograd's."""
    return _keys_of(_example(device, is_inference=True))


def _find(name: str, is_there: Callable[[int], bool], end: int = _LONGEST_OBJECT, step: int = _WORD) -> int:
    for offset in range(0, end, step):
        if is_there(offset):
            return offset
    raise AttributeError(f"the {name} of a tensor was not found in its memory")


def _place(name: str, examples: Iterable[tuple[int, Sequence[int]]], kind: Any = ctypes.c_int64) -> int:
    """The first offset at which every example, which is an address, is followed by its values."""
    known = [(address, bytes((kind * len(values))(*values))) for address, values in examples]

    def is_there(offset: int) -> bool:
        return all(ctypes.string_at(address + offset, len(data)) == data for address, data in known)

    return _find(name, is_there, step=ctypes.sizeof(kind))


def _version_places(normal: Tensor, inference: Tensor, end: int) -> tuple[int, int]:
    """Those of the pointer to the counter, and of the number behind that."""
    view, data = normal.detach(), normal.data  # Only the first shares its counter.

    def pointer(tensor: Tensor, offset: int) -> int:
        return ctypes.c_size_t.from_address(tensor._cdata + offset).value

    def holds_counter(offset: int) -> bool:
        own, shared, other, absent = (pointer(x, offset) for x in (normal, view, data, inference))
        return own == shared != other and bool(own and other) and not absent

    counter_at = _find("version counter", holds_counter, end)
    for tensor, count in ((normal, 37), (data, 59)):
        torch._C._increment_version([tensor] * count)
    versions = [(pointer(x, counter_at), [x._version]) for x in (normal, data)]
    return counter_at, _place("version", versions, ctypes.c_uint32)


def _places() -> list[int]:
    """Each field is recognised by its known values in several tensors. No unknown pointer is followed."""
    inference, normal = _example(is_inference=True), _example()
    examples = [
        torch.empty(4099, dtype=torch.float64, device="cpu").as_strided(
            (2, 3, 5, 7, 11), (13, 17, 19, 23, 29), 31
        ),
        torch._neg_view(
            torch.empty(613, dtype=torch.bfloat16, device="cpu").as_strided((6, 9), (41, 43), 47)
        ),
        inference,
    ]

    def field(name: str, values: Callable[[Tensor], Sequence[int]], kind: Any = ctypes.c_int64) -> int:
        return _place(name, ((x._cdata, values(x)) for x in examples), kind)

    keys_at, names = field("key set", lambda x: [_keys_of(x)]), getattr(torch._C.DispatchKey, "Named", None)
    return [
        _place("type", ((id(x), [id(Tensor)]) for x in examples)),
        _place("C++ object", ((id(x), [x._cdata]) for x in examples)),
        keys_at,
        field("dtype", lambda x: [dtype_code(x.dtype)], ctypes.c_uint16),
        field("number of dimensions", lambda x: [x.dim()]),
        field("shape", Tensor.size),
        field("strides", Tensor.stride),
        field("offset", lambda x: [int(x.storage_offset())]),
        field("storage", lambda x: [x.untyped_storage()._cdata]),
        _place("storage size", ((s._cdata, [s.nbytes()]) for s in map(Tensor.untyped_storage, examples))),
        *_version_places(normal, inference, keys_at),
        _keys_of(normal) ^ _keys_of(inference),
        0 if names is None else torch._C.DispatchKeySet(names).raw_repr(),
        _keys_of(inference),
    ]


def load(library: Path) -> list[Callable[..., Any]]:
    """Raises OSError or AttributeError if torch or Python is laid out in an unknown way."""
    functions = [ctypes.pythonapi[name] for name in _FROM_PYTHON.split()]
    functions += [torch_library()[f"aoti_torch_{name}"] for name in _FROM_TORCH.split()]
    words: list[Any] = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    with _outside_modes():
        words += *map(id, (None, True, False, dict, _GRAD, Tensor, torch.nn.Parameter)), *_places()
    imports = (ctypes.c_size_t * len(words))(*words)
    make_function = ctypes.PyDLL(str(library)).make_function
    make_function.restype = ctypes.py_object
    return [make_function(imports, number) for number in range(_FUNCTION_COUNT)]
