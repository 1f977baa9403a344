"""What a rule's Python says, computed on lists of floats. It uses neither torch nor the package."""

import math
import operator
import struct
from types import SimpleNamespace


class TooClose(Exception):
    """A comparison or a size would let rounding decide the result."""


def to_bfloat16(x):
    (bits,) = struct.unpack("I", struct.pack("f", x))
    return struct.unpack("f", struct.pack("I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000))[0]


class Matrix:
    """Has the methods of a tensor that the random rules call. A reduction is spread back over the shape."""

    def __init__(self, values, width, dtype):
        self.width, self.dtype = width, dtype
        values = list(values)
        if any(abs(x) > 1e4 for x in values):
            raise TooClose
        self.values = [to_bfloat16(x) if dtype == "bfloat16" else float(x) for x in values]

    def map(self, function, *others):
        columns = (x.values if isinstance(x, Matrix) else [x] * len(self.values) for x in others)
        return Matrix(map(function, self.values, *columns), self.width, self.dtype)

    def copy_(self, other):
        self.values = self.map(lambda _, y: y, other).values
        return self

    def clone(self):
        return self.map(float)

    def to(self, dtype):
        return self

    def add(self, other, alpha=1):
        return self.map(lambda x, y: x + alpha * y, other)

    def sub(self, other, alpha=1):
        return self.add(other, -alpha)

    def mul(self, other):
        return self.map(operator.mul, other)

    def div(self, other):
        return self.map(operator.truediv, other)

    def lerp(self, end, weight):
        return self.map(lambda x, y: x + weight * (y - x), end)

    def addcmul(self, a, b, value):
        return self.map(lambda x, y, z: x + value * y * z, a, b)

    def clamp(self, low, high):
        return self.map(lambda x: min(max(x, low), high))

    def masked_fill(self, mask, value):
        return where(mask, value, self)

    def abs(self):
        return self.map(abs)

    def sqrt(self):
        return self.map(math.sqrt)

    def sin(self):
        return self.map(math.sin)

    def _reduced(self, function, dim):
        def key(index):
            return {None: 0, -1: index // self.width, -2: index % self.width}[dim]

        places = range(len(self.values))
        peers = ([self.values[other] for other in places if key(other) == key(index)] for index in places)
        return Matrix(map(function, peers), self.width, self.dtype)

    def mean(self, dim=None, keepdim=False):
        return self._reduced(lambda xs: math.fsum(xs) / len(xs), dim)

    def amax(self, dim=None, keepdim=False):
        return self._reduced(max, dim)

    def __gt__(self, other):
        if self.dtype != "bfloat16" and any(abs(x - other) < 1e-3 for x in self.values):
            raise TooClose
        return self.map(operator.gt, to_bfloat16(other) if self.dtype == "bfloat16" else other)

    def __invert__(self):
        return self.map(operator.not_)

    def __neg__(self):
        return self.map(operator.neg)

    def __rsub__(self, other):
        return self.map(lambda x: other - x)

    def __and__(self, other):
        return self.map(lambda x, y: bool(x and y), other)

    def __or__(self, other):
        return self.map(lambda x, y: bool(x or y), other)

    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul
    __sub__, __truediv__, __rand__, __ror__ = sub, div, __and__, __or__


def _in_place(method):
    return lambda self, *args, **kwargs: self.copy_(method(self, *args, **kwargs))


for _name in ("add", "sub", "mul", "lerp", "addcmul", "clamp", "masked_fill"):
    setattr(Matrix, f"{_name}_", _in_place(getattr(Matrix, _name)))
Matrix.__iadd__, Matrix.__isub__, Matrix.__imul__ = Matrix.add_, Matrix.sub_, Matrix.mul_


def where(condition, a, b):
    matrices = [x for x in (condition, a, b) if isinstance(x, Matrix)]
    if not matrices:
        return a if condition else b
    return matrices[0].map(lambda _, holds, x, y: x if holds else y, condition, a, b)


def _bound(choose):
    return lambda a, b: a.map(choose, b) if isinstance(a, Matrix) else choose(a, b)


oc = SimpleNamespace(
    where=where,
    at_least=_bound(max),
    at_most=_bound(min),
    mean_square=lambda x: math.fsum(value * value for value in x.values) / len(x.values),
)


class State:
    """Assigning to a buffer copies, unless it is given the very matrix that it holds."""

    def __init__(self, **values):
        vars(self).update(values)

    def __setattr__(self, key, value):
        old = vars(self)[key]
        vars(self)[key] = old.clone().copy_(value) if isinstance(old, Matrix) and value is not old else value
