"""Reads the addresses of a list of tensors in C++, through the stable C functions of torch and Python.

Asking each tensor for the size of its storage from Python would take longer than all the other checks
of a step together.
"""

import ctypes
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

# The functions arrive as pointers, so that the library needs no header and links against nothing.
SOURCE = """\
typedef long long i64;
typedef __PTRDIFF_TYPE__ Size;
typedef char Object;
struct Method { const char* name; Object* (*function)(Object*, Object*); int flags; const char* doc; };
template <class T> using Getter = int (*)(void* tensor, T* value);

static Size handle_offset;
static struct Imports {
  Size (*list_size)(Object*);
  Object* (*list_item)(Object*, Size);
  Object* (*new_bytes)(const char*, Size);
  i64* (*bytes_data)(Object*);
  Object* (*build_value)(const char*, ...);
  void (*release)(Object*);
  Object* (*new_function)(Method*, Object*, Object*);
  Getter<i64> data_ptr, storage_size, storage_offset, dim;
  Getter<i64*> sizes, strides;
  Getter<int> dtype;
  Size (*element_size)(int dtype);
} f;

static bool fits_storage(void* tensor) {
  i64 bytes, last, dim, *sizes, *strides;
  int dtype;
  if (f.storage_size(tensor, &bytes) || f.storage_offset(tensor, &last) || f.dim(tensor, &dim) ||
      f.sizes(tensor, &sizes) || f.strides(tensor, &strides) || f.dtype(tensor, &dtype))
    return false;
  for (i64 d = 0; d < dim; ++d) {
    if (!sizes[d]) return true;
    last += (sizes[d] - 1) * strides[d];
  }
  return (last + 1) * f.element_size(dtype) <= bytes;
}

static Object* walk(Object*, Object* list) {
  const Size count = f.list_size(list);
  Object* const result = count < 0 ? nullptr : f.new_bytes(nullptr, count * sizeof(i64));
  if (!result) return nullptr;
  i64* const addresses = f.bytes_data(result);
  for (Size index = 0; index < count; ++index) {
    void* const tensor = f.list_item(list, index) + handle_offset;
    if (!fits_storage(tensor) || f.data_ptr(tensor, addresses + index)) {
      f.release(result);
      return f.build_value("");
    }
  }
  return result;
}

// A built-in function is called in a tenth of the time that ctypes takes.
extern "C" Object* make_walk(const Imports* imports, Size offset) {
  const int ONE_ARGUMENT = 8;
  static Method method = {"walk", walk, ONE_ARGUMENT, nullptr};
  f = *imports, handle_offset = offset;
  return f.new_function(&method, nullptr, nullptr);
}
"""
# These are in the order of `Imports`.
_FROM_PYTHON = (
    *("PyList_Size", "PyList_GetItem", "PyBytes_FromStringAndSize", "PyBytes_AsString"),
    *("Py_BuildValue", "Py_DecRef", "PyCFunction_NewEx"),
)
_FROM_TORCH = (
    *("get_data_ptr", "get_storage_size", "get_storage_offset", "get_dim"),
    *("get_sizes", "get_strides", "get_dtype", "dtype_element_size"),
)

# It takes tensors with plain storage. It returns a 64-bit address for each, or None if any reaches past
# the end of its storage.
Walk = Callable[[list[Tensor]], bytes | None]


def _handle_offset() -> int:
    """Where a tensor's Python object holds the C++ tensor, which is a single pointer."""
    probe, word = Tensor.__new__(Tensor), ctypes.sizeof(ctypes.c_void_p)
    for offset in range(object.__basicsize__, torch._C.TensorBase.__basicsize__ - word + 1, word):
        if ctypes.c_void_p.from_address(id(probe) + offset).value == probe._cdata:
            return offset
    raise AttributeError("the C++ tensor was not found in its Python object")


def load(library: Path) -> Walk:
    """`library` is built from `SOURCE`. Raises OSError or AttributeError if torch is laid out otherwise."""
    shim = ctypes.CDLL(torch._C.__file__)  # A look-up also searches the libraries that this one needs.
    functions = [ctypes.pythonapi[name] for name in _FROM_PYTHON]
    functions += [shim[f"aoti_torch_{name}"] for name in _FROM_TORCH]
    imports = (ctypes.c_void_p * len(functions))(*(ctypes.cast(f, ctypes.c_void_p) for f in functions))
    make_walk = ctypes.PyDLL(str(library)).make_walk
    make_walk.restype = ctypes.py_object
    return make_walk(imports, ctypes.c_ssize_t(_handle_offset()))
