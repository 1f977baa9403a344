"""Loads the library that `native_source` describes, and finds the fields of a tensor that it reads."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# These three are in the order of `Imports` and of `make_function`.
_FROM_PYTHON = """
    PyList_New PyList_Size PyList_GetItem PyList_SetItem PyList_Append PyDict_GetItem PyDict_Next PyDict_Size
    PyObject_GetAttr PyLong_FromLongLong PyLong_AsVoidPtr PyBytes_FromStringAndSize PyBytes_AsString
    PyObject_GetBuffer PyBuffer_Release PyTuple_Pack Py_IncRef Py_DecRef PyCFunction_NewEx
"""
_FROM_TORCH = """
    get_data_ptr get_storage_size get_storage_offset get_dim get_numel get_sizes get_strides get_dtype
    get_device_index dtype_element_size
"""
_FUNCTION_COUNT = 5
_GRAD = "grad"
_WORD = ctypes.sizeof(ctypes.c_void_p)
_LONGEST_TENSOR = 256  # In bytes. A search stops at its field, well before that.


@cache
def _torch_library() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)  # A look-up also searches the libraries that this one needs.


@cache
def dtype_code(dtype: torch.dtype) -> int:
    return _torch_library()[f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}"]()


def _keys_of(tensor: Tensor) -> int:
    """Torch's dispatch keys. They tell the device type, the layout, and whether it is a lazy view."""
    return torch._C._dispatch_keys(tensor).raw_repr()


def _example(device: torch.device | str = "cpu", is_inference: bool = False) -> Tensor:
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch.inference_mode(is_inference),
    ):
        return torch.empty(1, dtype=torch.float32, device=device)


@cache
def plain_keys(device: torch.device) -> int:
    """Those of an ordinary tensor on the device, apart from autograd's."""
    return _keys_of(_example(device, is_inference=True))


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _find(name: str, end: int, is_there: Callable[[int], bool], step: int = _WORD) -> int:
    for offset in range(0, end, step):
        if is_there(offset):
            return offset
    raise AttributeError(f"the {name} of a tensor was not found in its memory")


def _places() -> list[int]:
    """Each field is recognised by its known values in several tensors. No unknown pointer is followed."""
    normal, inference = _example(), _example(is_inference=True)
    with torch.inference_mode(False):
        view, data = normal.detach(), normal.data  # Only the first shares its version counter.
        examples = normal, inference, torch._neg_view(normal)

    def holds_tensor(at: int) -> bool:
        return all(_word(id(tensor) + at) == tensor._cdata for tensor in examples)

    def holds_keys(at: int) -> bool:
        return all(_word(tensor._cdata + at) == _keys_of(tensor) for tensor in examples)

    def holds_counter(at: int) -> bool:
        own, shared, other, absent = (_word(x._cdata + at) for x in (normal, view, data, inference))
        return own == shared != other and bool(own and other) and not absent

    def holds_version(at: int) -> bool:
        version = ctypes.c_uint32.from_address(_word(normal._cdata + counter_at) + at)
        before = version.value
        torch._C._increment_version([normal] * 5)
        return before + 5 == version.value == normal._version

    type_at = _find("type", object.__basicsize__, lambda at: _word(id(normal) + at) == id(Tensor))
    tensor_at = _find("C++ object", torch._C.TensorBase.__basicsize__, holds_tensor)
    keys_at = _find("key set", _LONGEST_TENSOR, holds_keys)
    counter_at = _find("version counter", keys_at, holds_counter)
    version_at = _find("version", 4 * _WORD, holds_version, step=4)
    names = getattr(torch._C.DispatchKey, "Named", None)
    ignored_keys = 0 if names is None else torch._C.DispatchKeySet(names).raw_repr()
    autograd_keys = _keys_of(normal) ^ _keys_of(inference)
    return [type_at, tensor_at, keys_at, counter_at, version_at, autograd_keys, ignored_keys]


def load(library: Path) -> list[Callable[..., Any]]:
    """Raises OSError or AttributeError if torch or Python is laid out in an unknown way."""
    functions = [ctypes.pythonapi[name] for name in _FROM_PYTHON.split()]
    functions += [_torch_library()[f"aoti_torch_{name}"] for name in _FROM_TORCH.split()]
    words: list[Any] = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        words += *map(id, (None, True, False, _GRAD)), *_places()
    imports = (ctypes.c_size_t * len(words))(*words)
    make_function = ctypes.PyDLL(str(library)).make_function
    make_function.restype = ctypes.py_object
    return [make_function(imports, number) for number in range(_FUNCTION_COUNT)]
