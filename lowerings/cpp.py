"""Prints a `Program` as one OpenMP kernel over a table. It includes no header, so it builds in a blink."""

import math
from collections.abc import Iterable
from string import Template
from textwrap import indent

import torch

from . import table
from .program import Kind, LoweringError, Program, Value

ENTRY_POINT = "step"
_TILE_BYTES = 256  # of each operand between prefetches; smaller and larger both measured slower

_TYPES = {
    torch.bool: "bool",
    torch.int64: "i64",
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
}
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_LIBM = (
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "sin",
    "cos",
    "tanh",
    "erf",
    "floor",
    "ceil",
    "trunc",
)
_OPS = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()},
    **{op: f"__builtin_{op}{{f}}({{0}})" for op in _LIBM},
    **{op: f"__builtin_{op}{{f}}({{0}}, {{1}})" for op in ("pow", "atan2", "copysign")},
    "fma": "{0} * {1} + {2}",
    "neg": "-{0}",
    "abs": "__builtin_fabs{f}({0})",
    "square": "{0} * {0}",
    "reciprocal": "1 / {0}",
    "rsqrt": "1 / __builtin_sqrt{f}({0})",
    "round": "__builtin_nearbyint{f}({0})",
    "sigmoid": "1 / (1 + __builtin_exp{f}(-{0}))",
    "sign": "pick({0} > 0, ({type})1, ({type})0) - pick({0} < 0, ({type})1, ({type})0)",
    "relu": "pick({0} < 0, ({type})0, {0})",
    "maximum": "pick(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "pick(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "where": "pick({0}, {1}, {2})",
    "isnan": "{0} != {0}",
    "isinf": "__builtin_isinf({0})",
    "logical_and": "(bool){0} & (bool){1}",
    "logical_or": "(bool){0} | (bool){1}",
    "logical_xor": "(bool){0} ^ (bool){1}",
    "logical_not": "!{0}",
    "round_to_bfloat16": "rounded<bf16>({0})",
    "round_to_float16": "(float)(_Float16){0}",
    "to_dtype": "({type}){0}",
}

_PRELUDE = """\
typedef long long i64;
typedef unsigned short bf16;
static inline float widen(float x) { return x; }
static inline double widen(double x) { return x; }
static inline float widen(bf16 x) { return __builtin_bit_cast(float, (unsigned)x << 16); }
// By bits: nested `?:` become branches, and a loop with branches is not vectorised.
template <class Bits, class T> static inline T blend(bool first, T a, T b) {
  const Bits mask = -(Bits)first;
  return __builtin_bit_cast(T, (__builtin_bit_cast(Bits, a) & mask) | (__builtin_bit_cast(Bits, b) & ~mask));
}
static inline float pick(bool first, float a, float b) { return blend<int>(first, a, b); }
static inline double pick(bool first, double a, double b) { return blend<i64>(first, a, b); }
static inline i64 pick(bool first, i64 a, i64 b) { return blend<i64>(first, a, b); }
static inline bool pick(bool first, bool a, bool b) { return (first & a) | (!first & b); }
template <class T, class U> static inline void narrow(T& to, U x) { to = (T)x; }
template <class U> static inline void narrow(bf16& to, U wide) {
  const float x = (float)wide;
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  to = (bf16)((x != x ? 0x7fc00000u : bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}
template <class T> static inline float rounded(float x) {
  T stored;
  narrow(stored, x);
  return widen(stored);
}
"""

# Compilers do not vectorise float16 casts on x86, so such operands pass through small float tiles.
_FLOAT16_PRELUDE = """\
typedef _Float16 f16;
static inline float widen(f16 x) { return x; }
#if defined(__AVX512F__)
#define LANES 16
#define WIDEN_LANES(x) __builtin_ia32_vcvtph2ps512_mask(x, floats{}, -1, 4)
#define NARROW_LANES(x) __builtin_ia32_vcvtps2ph512_mask(x, 0, halves{}, -1)
#elif defined(__F16C__)
#define LANES 8
#define WIDEN_LANES(x) __builtin_ia32_vcvtph2ps256(x)
#define NARROW_LANES(x) __builtin_ia32_vcvtps2ph256(x, 0)
#endif
#ifdef LANES
typedef short halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#endif
static inline void widen_tile(float* to, const f16* from, i64 n) {
  i64 i = 0;
#ifdef LANES
  for (; i + LANES <= n; i += LANES) *(floats*)(to + i) = WIDEN_LANES(*(const halves*)(from + i));
#endif
  for (; i < n; ++i) to[i] = from[i];
}
static inline void narrow_tile(f16* to, const float* from, i64 n) {
  i64 i = 0;
#ifdef LANES
  for (; i + LANES <= n; i += LANES) *(halves*)(to + i) = NARROW_LANES(*(const floats*)(from + i));
#endif
  for (; i < n; ++i) to[i] = (f16)from[i];
}
"""

_KERNEL = Template("""\
$prelude
const i64 HOISTED = $hoisted_count, SCALARS = $scalar_count;
const i64 SERIAL_BELOW = 32768, LARGEST_SHARE = 1 << 20, TILE = $tile;

// Hardware prefetchers stop at the end of each page. A prefetch past the end of a tensor does no harm.
template <class T> static inline void prefetch(const T* tile) {
  const char* const ahead = (const char*)tile + 2048;
  for (i64 byte = 0; byte < TILE * (i64)sizeof(T); byte += 64) __builtin_prefetch(ahead + byte);
}

// Advances one parameter's counters and computes what its loop needs from scalars alone.
static void prepare(const i64* row, i64 rows, const double* scalars, double* hoisted) {
$prepare
}

static void update(const i64* row, i64 rows, const double* hoisted, i64 begin, i64 end) {
$update
}

// `starts` and `hoisted` are scratch: rows + 1 and rows * HOISTED words.
extern "C" void $entry_point(const i64* table, i64* starts, double* hoisted, i64 rows, const double* scalars,
                             int threads) {
  i64 total = 0;
  for (i64 r = 0; r < rows; ++r) {
    starts[r] = total;
    const i64 numel = table[$numel * rows + r];
    if (numel == $absent) continue;
    total += numel;
    prepare(table + r, rows, scalars + table[$scalar_row * rows + r] * SCALARS, hoisted + r * HOISTED);
  }
  starts[rows] = total;

  // Threads share out the elements, not the tensors, so one large tensor keeps all of them busy.
  if (total < SERIAL_BELOW) threads = 1;
  const i64 shares = (total / (threads * LARGEST_SHARE) + 1) * threads;
  const i64 share = (total / shares / TILE + 1) * TILE;
  const auto update_share = [=](i64 from) {
    const i64 to = from + share < total ? from + share : total;
    i64 r = 0;
    for (i64 above = rows; above - r > 1;) {
      const i64 middle = (r + above) / 2;
      if (starts[middle] <= from) r = middle; else above = middle;
    }
    for (; starts[r] < to; ++r) {
      const i64 begin = from > starts[r] ? from - starts[r] : 0;
      const i64 end = (to < starts[r + 1] ? to : starts[r + 1]) - starts[r];
      if (begin < end) update(table + r, rows, hoisted + r * HOISTED, begin, end);
    }
  };
  if (threads == 1) {
    for (i64 from = 0; from < total; from += share) update_share(from);
  } else {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (i64 from = 0; from < total; from += share) update_share(from);
  }
}
""")


def _literal(number: float) -> str:
    if math.isnan(number):
        return '__builtin_nan("")'
    return repr(number).replace("inf", "__builtin_inf()")


def _assignments(program: Program, values: Iterable[Value], loads: dict[int, str]) -> list[str]:
    lines = []
    for value in values:
        ctype = _TYPES[value.dtype]
        if value.op == "load":
            expression = loads[int(value.literal)]
        elif value.op == "constant":
            expression = _literal(value.literal)
        elif value.op in _OPS:
            args = (program.names[arg] for arg in value.args)
            expression = _OPS[value.op].format(*args, type=ctype, f="f" if ctype == "float" else "")
        else:
            raise LoweringError(f"the C++ back end has no `{value.op}`")
        lines.append(f"const {ctype} {program.names[value]} = {expression};")
    return lines


def _pointers(program: Program, kind: Kind) -> list[str]:
    lines = []
    for position in program.positions(kind):
        ctype, column = _TYPES[program.inputs[position].dtype], table.FIRST_ADDRESS + position
        lines.append(f"{ctype}* const {program.identifier(position)}_at = ({ctype}*)row[{column} * rows];")
    return lines


def _prepare(program: Program) -> list[str]:
    loads = {position: f"scalars[{index}]" for index, position in enumerate(program.positions(Kind.SCALAR))}
    loads |= {p: f"widen(*{program.identifier(p)}_at)" for p in program.positions(Kind.COUNTER)}
    counters = program.stores_of(Kind.COUNTER)
    return [
        *_pointers(program, Kind.COUNTER),
        *_assignments(program, program.scalar_values, loads),
        *(f"narrow(*{program.identifier(p)}_at, {program.names[v]});" for p, v in counters.items()),
        *(f"hoisted[{index}] = {program.names[v]};" for index, v in enumerate(program.hoisted)),
    ]


def _block(header: str, lines: list[str]) -> list[str]:
    return [header + " {", *(f"  {line}" for line in lines), "}"]


def _update(program: Program) -> list[str]:
    stores = program.stores_of(Kind.ELEMENTS)
    names = {position: program.identifier(position) for position in program.positions(Kind.ELEMENTS)}
    tiled = [position for position in names if program.inputs[position].dtype == torch.float16]
    element = {p: f"{name}_tile[i]" if p in tiled else f"{name}_at[begin + i]" for p, name in names.items()}
    body = [
        *_assignments(program, program.element_values, {p: f"widen({x})" for p, x in element.items()}),
        *(f"narrow({element[position]}, {program.names[value]});" for position, value in stores.items()),
    ]
    tile = [
        "const i64 n = end - begin < TILE ? end - begin : TILE;",
        *(f"prefetch({name}_at + begin);" for name in names.values()),
        *(f"alignas(64) float {names[p]}_tile[TILE];" for p in tiled),
        *(f"widen_tile({names[p]}_tile, {names[p]}_at + begin, n);" for p in tiled),
        "#pragma omp simd",
        *_block("for (i64 i = 0; i < n; ++i)", body),
        *(f"narrow_tile({names[p]}_at + begin, {names[p]}_tile, n);" for p in tiled if p in stores),
    ]
    return [
        *_pointers(program, Kind.ELEMENTS),
        *(
            f"const {_TYPES[value.dtype]} {program.names[value]} = hoisted[{index}];"
            for index, value in enumerate(program.hoisted)
        ),
        *_assignments(program, program.loop_constants, {}),
        *_block("for (; begin < end; begin += TILE)", tile),
    ]


def generate(program: Program) -> str:
    has_float16 = any(item.dtype == torch.float16 for item in program.inputs)
    return _KERNEL.substitute(
        prelude=_PRELUDE + (_FLOAT16_PRELUDE if has_float16 else ""),
        entry_point=ENTRY_POINT,
        hoisted_count=len(program.hoisted),
        scalar_count=len(program.positions(Kind.SCALAR)),
        prepare=indent("\n".join(_prepare(program)), "  "),
        update=indent("\n".join(_update(program)), "  "),
        tile=_TILE_BYTES // max(program.inputs[p].dtype.itemsize for p in program.positions(Kind.ELEMENTS)),
        numel=table.NUMEL,
        scalar_row=table.SCALAR_ROW,
        absent=table.ABSENT,
    )
