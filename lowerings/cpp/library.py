"""The C++ that generated kernels call. A kernel includes only the parts that it needs."""

from ..ir import rounding

# The memory floor is built on this part too.
LOOPS = """\
typedef long long i64;
// VECTORISE promises that a loop's turns are independent. VECTORISE_FEW is for a small, fixed number of
// turns, which would otherwise be unrolled before the vectoriser sees them.
#ifdef __clang__
#define VECTORISE_FEW _Pragma("clang loop vectorize(assume_safety)")
// Left to itself, clang takes only half a vector of floats in a loop that also sums doubles.
#if defined(__AVX512F__)
#define VECTORISE VECTORISE_FEW _Pragma("clang loop vectorize_width(16)")
#elif defined(__AVX__)
#define VECTORISE VECTORISE_FEW _Pragma("clang loop vectorize_width(8)")
#else
#define VECTORISE VECTORISE_FEW _Pragma("clang loop vectorize_width(4)")
#endif
#else
#define VECTORISE _Pragma("GCC ivdep")
#define VECTORISE_FEW VECTORISE _Pragma("GCC unroll 1")
#endif
// Torch's own threads. Its functions arrive as pointers, so that we link against nothing.
struct Threads {
  int (*parallel_for)(i64 begin, i64 end, i64 grain, void (*run)(i64, i64, void*), void* context);
  int (*get_count)(unsigned* count);
  bool may_be_broken;  // by a fork
  i64 count() const {
    unsigned count;
    return get_count(&count) ? 1 : count;
  }
  // Calls `run(begin, end)` in each thread, with an even part of the numbers below `count`.
  template <class Run> void split(i64 count, Run run) const {
    parallel_for(0, count, 1, [](i64 begin, i64 end, void* run) { (*(Run*)run)(begin, end); }, &run);
  }
};
"""

BASICS = """\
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
// Rounding would carry a NaN's low bits into its sign. A plain NaN has none, and arithmetic adds none.
static inline float with_plain_nan(float x) { return pick(x != x, __builtin_nanf(""), x); }
static inline double with_plain_nan(double x) { return pick(x != x, __builtin_nan(""), x); }
static inline float round_to_bfloat16(float x) {
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  return __builtin_bit_cast(float, (bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u);
}
static inline void narrow_exactly(bf16& to, float x) { to = (bf16)(__builtin_bit_cast(unsigned, x) >> 16); }
template <class U> static inline void narrow(bf16& to, U wide) {
  const float x = (float)wide;
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  to = (bf16)((x != x ? 0x7fc00000u : bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}
// Hardware prefetchers stop at the end of each page. A prefetch past the end of a tensor does no harm.
// The distances, in bytes, were tuned on Zen 5 and on Zen 2, where the longer one is up to 30% slower.
#ifdef __AVX512F__
const i64 AHEAD = 2048;
#else
const i64 AHEAD = 512;
#endif
template <i64 N, class T> static inline void prefetch(const T* tile) {
  for (i64 byte = 0; byte < N * (i64)sizeof(T); byte += 64)
    __builtin_prefetch((const char*)tile + AHEAD + byte);
}
static inline i64 least(i64 a, i64 b) { return a < b ? a : b; }
static inline i64 parts(i64 size, i64 part) { return (size + part - 1) / part; }

// One tensor's row in each of the tables.
struct Row {
  const i64 *pointers, *shapes;
  double *slots, *scratch;
  i64 rows;
  Row operator+(i64 r) const { return {pointers + r, shapes + r, slots + r, scratch, rows}; }
  i64 word(i64 column) const { return pointers[column * rows]; }
  i64 shape(i64 column) const { return shapes[column * rows]; }
  double& slot(i64 number) const { return slots[number * rows]; }
  template <class T> T* area(i64 column) const { return (T*)(scratch + shape(column)); }
};
"""

# This part needs BASICS, and the constants that `printer` puts before it.
LAUNCH = """\
struct Arguments {
  const Threads* threads;
  Row table;
  i64* starts;  // scratch, of rows + 1 words
  double* sum;  // of the first result
};
const i64 SERIAL_BELOW = 32768, TORCH_GRAIN = 32768, LARGEST_SHARE = 1 << 20, ALIGNMENT = 128;

static i64 thread_count(const Arguments& a, i64 points) {
  if (points < SERIAL_BELOW) return 1;
  // Threads that a fork may have broken are used only where eager would use them too.
  bool is_safe = !a.threads->may_be_broken;
  for (i64 r = 0; r < a.table.rows && !is_safe; ++r) is_safe = (a.table + r).word(NUMEL) > TORCH_GRAIN;
  return is_safe ? a.threads->count() : 1;
}

// Threads share out the points, not the tensors, so one large tensor keeps all of them busy.
template <class Loop>
static void run_loop(const Arguments& a, i64 first, i64 last, i64 (*size)(const Row&), Loop loop) {
  const Row table = a.table;
  i64 *const starts = a.starts, total = 0;
  for (i64 r = first; r < last; ++r) {
    starts[r] = total;
    if ((table + r).word(NUMEL) != ABSENT) total += size(table + r);
  }
  starts[last] = total;
  const i64 threads = thread_count(a, total), shares = (total / (threads * LARGEST_SHARE) + 1) * threads;
  const i64 share = (total / shares / ALIGNMENT + 1) * ALIGNMENT;
  const auto run_share = [=](i64 number) {
    const i64 from = (GOES_BACKWARDS ? shares - 1 - number : number) * share, to = least(from + share, total);
    i64 r = first;
    for (i64 above = last; above - r > 1;) {
      const i64 middle = (r + above) / 2;
      if (starts[middle] <= from) r = middle; else above = middle;
    }
    for (; starts[r] < to; ++r) {
      const i64 begin = from > starts[r] ? from - starts[r] : 0, end = least(to, starts[r + 1]) - starts[r];
      if (begin < end) loop(table + r, begin, end);
    }
  };
  // Unless shares are fixed, each thread takes the next one that is left, so a slow thread takes fewer.
  i64 taken = 0;
  const auto run_shares = [=, &taken](i64 begin, i64 end) __attribute__((noinline)) {
    if (!HAS_FIXED_SHARES) end = shares;
    for (i64 n; (n = HAS_FIXED_SHARES ? begin++ : __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED)) < end;)
      run_share(n);
  };
  if (threads == 1) run_shares(0, shares); else a.threads->split(shares, run_shares);
}
"""

# A kernel makes itself a built-in function, which Python calls several times faster than it calls ctypes.
# These functions arrive as pointers, in the order of `Python`.
PYTHON_FUNCTIONS = (
    *("PyObject_GetBuffer", "PyBuffer_Release", "PyLong_AsLongLong", "Py_BuildValue"),
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyCFunction_NewEx"),
)
BINDING = """\
struct Object;
struct Buffer { const double* data; void* rest[9]; };
struct Method { const char* name; Object* (*call)(Object*, Object**, i64); int flags; const char* doc; };
static struct Python {
  int (*get_buffer)(Object*, Buffer*, int flags);
  void (*release_buffer)(Buffer*);
  i64 (*as_integer)(Object*);
  Object* (*build_value)(const char*, ...);
  void* (*release_gil)();
  void (*take_gil)(void*);
  Object* (*new_function)(Method*, Object*, Object*);
} python;

// Python calls this with the address of the `Arguments`, an array of scalars, and the stage.
static Object* launch(Object*, Object** given, i64) {
  const i64 address = python.as_integer(given[0]), stage = python.as_integer(given[2]);
  Buffer scalars;
  if (python.get_buffer(given[1], &scalars, 0)) return nullptr;
  void* const thread = python.release_gil();
  run_stages(*(const Arguments*)address, scalars.data, stage);
  python.take_gil(thread);
  python.release_buffer(&scalars);
  return python.build_value("");
}
extern "C" Object* make_launch(const Python* functions) {
  const int FAST_CALL = 0x80;
  static Method method = {"launch", launch, FAST_CALL, nullptr};
  python = *functions;
  return python.new_function(&method, nullptr, nullptr);
}
"""

# On x86, GCC before 12 and clang before 15 have no float16 type, and GCC 12 does not vectorise its casts.
# So a float16 is its bits there, and such operands pass through small float tiles.
FLOAT16 = """\
static inline int bits_of(float x) { return __builtin_bit_cast(int, x); }
static inline float float_of(int bits) { return __builtin_bit_cast(float, bits); }
// The addition drops the bits that a float16 of this size lacks, and rounds to even.
static inline float round_to_float16(float x) {
  const float size = __builtin_fabsf(x), power = float_of(bits_of(x) & 0x7f800000);
  const float shift = pick(power < 0x1p-14f, 0x1p-14f, pick(power > 0x1p15f, 0x1p15f, power)) * 0x1p13f;
  const float rounded = size + shift - shift;
  return __builtin_copysignf(pick(rounded > 65504, __builtin_inff(), rounded), x);
}
#ifdef __aarch64__
typedef __fp16 f16;
static inline float widen(const f16& x) { return x; }
template <class U> static inline void narrow(f16& to, U x) { to = (float)x; }
#else
enum f16 : unsigned short {};
const int EXPONENT_GAP = (127 - 15) << 23;
static inline float widen(f16 x) {
  const int size = x & 0x7fff, moved = (size << 13) + EXPONENT_GAP;
  const float normal = float_of(blend<int>(size >= 0x7c00, moved + EXPONENT_GAP, moved));
  return float_of(bits_of(pick(size < 0x400, size * 0x1p-24f, normal)) | (unsigned)(x & 0x8000) << 16);
}
template <class U> static inline void narrow(f16& to, U x) {
  const float rounded = round_to_float16((float)x), size = __builtin_fabsf(rounded);
  const int bits = bits_of(size), gap = blend<int>(bits >= 0x7f800000, 2 * EXPONENT_GAP, EXPONENT_GAP);
  // Floats near a half lie as far apart as subnormal float16s do.
  const int narrowed = blend<int>(size < 0x1p-14f, bits_of(size + 0.5f) - bits_of(0.5f), (bits - gap) >> 13);
  to = (f16)(narrowed | (bits_of(rounded) >> 16 & 0x8000));
}
#endif
#ifdef __F16C__
#ifdef __AVX512F__
const i64 LANES = 16;
#else
const i64 LANES = 8;
#endif
typedef short halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
// GCC and clang have different built-in functions for these instructions.
#define WIDEN(to, from) __asm__("vcvtph2ps %1, %0" : "=x"(to) : "x"(from))
#define NARROW(to, from) __asm__("vcvtps2ph $0, %1, %0" : "=x"(to) : "x"(from))
static inline void widen_tile(float* to, const f16* from, i64 n) {
  i64 i = 0;
  for (; i + LANES <= n; i += LANES) WIDEN(*(floats*)(to + i), *(const halves*)(from + i));
  for (; i < n; ++i) WIDEN(to[i], float_of(from[i]));
}
static inline void narrow_tile(f16* to, const float* from, i64 n) {
  i64 i = 0;
  for (; i + LANES <= n; i += LANES) NARROW(*(halves*)(to + i), *(const floats*)(from + i));
  for (float narrowed; i < n; ++i) {
    NARROW(narrowed, from[i]);
    to[i] = (f16)(bits_of(narrowed) & 0xffff);
  }
}
#else
static inline void widen_tile(float* to, const f16* from, i64 n) {
  VECTORISE for (i64 i = 0; i < n; ++i) to[i] = widen(from[i]);
}
static inline void narrow_tile(f16* to, const float* from, i64 n) {
  VECTORISE for (i64 i = 0; i < n; ++i) narrow(to[i], from[i]);
}
#endif
"""

NOISE = (
    "static inline unsigned mixed(unsigned x) {\n"
    + "".join(f"  x = (x ^ (x >> {shift})) * {multiplier}u;\n" for shift, multiplier in rounding.ROUNDS)
    + f"  return x ^ (x >> {rounding.LAST_SHIFT});\n"
    + """\
}
template <int DROPPED> static inline float round_by(float x, unsigned noise) {
  const unsigned bits = x != x ? 0x7fc00000u : __builtin_bit_cast(unsigned, x) + noise;
  return __builtin_bit_cast(float, bits & (~0u << DROPPED));
}
"""
)

REDUCTIONS = """\
struct Sum {
  static constexpr double start = 0;
  template <class T> static T of(T a, T b) { return a + b; }
};
struct Max {
  static constexpr double start = -__builtin_inf();
  template <class T> static T of(T a, T b) { return pick((a > b) | (a != a), a, b); }
};
// Inlining the recursion would only make the build slow.
template <class Op> __attribute__((noinline)) static double pairwise(const double* values, i64 n) {
  if (n > 16) return Op::of(pairwise<Op>(values, n / 2), pairwise<Op>(values + n / 2, n - n / 2));
  double total = Op::start;
  for (i64 i = 0; i < n; ++i) total = Op::of(total, values[i]);
  return total;
}
// An accumulator for each place in a tile, so that the order of a sum is no choice of the compiler's.
template <class Op, i64 N> struct Lanes {
  alignas(64) double lane[N];
  Lanes() { for (i64 i = 0; i < N; ++i) lane[i] = Op::start; }
  void add(i64 i, double x) { lane[i] = Op::of(lane[i], x); }
  double total() {
    for (i64 half = N / 2; half; half /= 2)
      for (i64 i = 0; i < half; ++i) add(i, lane[i + half]);
    return lane[0];
  }
};
// Cuts a tensor into blocks by its shape alone, so that totals do not depend on the thread count.
// Each `period` of points is cut alike, into blocks of `unit` and a remainder.
struct Blocks {
  i64 period, unit;
  i64 count() const { return parts(period, unit); }
  i64 first_from(i64 point) const { return point / period * count() + parts(point % period, unit); }
  i64 begin(i64 block) const { return block / count() * period + block % count() * unit; }
};
"""

# A tile is whole matrices, whole rows of one matrix, or part of a row. Values of a row or a column are
# spread over a tile before the loop body runs, and folded out of one after it.
AXES = """\
const i64 WIDE_TILE = 256, CHUNK = 8;  // tiles and scratch areas have a chunk to spare at their end
template <class T> struct Chunk { typedef T type __attribute__((vector_size(CHUNK * sizeof(T)))); };
struct Tile {
  i64 height, width, begin, n, row, column, matrix;
  bool has_matrices() const { return height * width <= WIDE_TILE; }
  Tile(i64 height, i64 width, i64 begin, i64 end) : height(height), width(width), begin(begin) {
    row = begin / width, column = begin % width, matrix = row / height;
    const i64 whole = has_matrices() ? height * width : width;
    n = least(end - begin, whole <= WIDE_TILE ? WIDE_TILE / whole * whole : least(WIDE_TILE, width - column));
  }
};
// Calls `visit` with each point of a tile, and with where that lies in a channels_last tensor.
template <class Visit> static inline void interleaved(const Tile& t, i64 channels, Visit visit) {
  const i64 size = t.height * t.width;
  i64 channel = t.matrix % channels, image = (t.matrix - channel) * size;
  for (i64 i = 0, point = t.begin - t.matrix * size; i < t.n; point = 0) {
    for (; point < size && i < t.n; ++point, ++i) visit(i, image + point * channels + channel);
    if (++channel == channels) channel = 0, image += channels * size;
  }
}
template <class T> static inline const T* spread_runs(T* to, const T* from, i64 length, i64 n) {
  if (length == 1) return from;
  for (i64 at = 0; at < n; at += length, ++from) {
    const typename Chunk<T>::type value = *from - typename Chunk<T>::type{};
    for (i64 i = at, end = least(at + length, n); i < end; i += CHUNK)
      __builtin_memcpy(to + i, &value, sizeof value);
  }
  return to;
}
template <class T> static inline const T* spread_rows(T* to, const T* from, const Tile& t) {
  return spread_runs(to, from + t.row, t.width, t.n);
}
template <class T> static inline const T* spread_matrices(T* to, const T* from, const Tile& t) {
  return spread_runs(to, from + t.matrix, t.height * t.width, t.n);
}
template <class T> static inline const T* spread_columns(T* to, const T* from, const Tile& t) {
  from += t.matrix * t.width + t.column;
  if (t.height == 1 || t.n <= t.width) return from;
  for (i64 at = 0; at < t.n; from += t.width)
    for (i64 r = 0; r < t.height && at < t.n; ++r, at += t.width)
      for (i64 i = 0; i < t.width; i += CHUNK) __builtin_memcpy(to + at + i, from + i, CHUNK * sizeof(T));
  return to;
}
template <class Op, class T> static inline double fold_run(const T* from, i64 n) {
  T lanes[16];
  for (i64 i = 0; i < 16; ++i) lanes[i] = Op::start;
  i64 at = 0;
  for (; at + 16 <= n; at += 16)
    VECTORISE_FEW for (i64 i = 0; i < 16; ++i) lanes[i] = Op::of(lanes[i], from[at + i]);
  T total = Op::start;
  if (at) {
    VECTORISE_FEW for (i64 i = 0; i < 8; ++i) lanes[i] = Op::of(lanes[i], lanes[i + 8]);
    for (i64 i = 0; i < 4; ++i) total = Op::of(total, Op::of(lanes[i], lanes[i + 4]));
  }
  for (; at < n; ++at) total = Op::of(total, from[at]);
  return total;
}
template <class Op, class T>
static inline void fold_rows(T* to, const T* from, const Tile& t, double& carry) {
  to += t.row;
  if (t.width > WIDE_TILE) {
    *to = carry = Op::of(t.column ? carry : Op::start, fold_run<Op>(from, t.n));
  } else if (t.width == 1) {
    __builtin_memcpy(to, from, t.n * sizeof(T));
  } else if (t.width == 3) {  // most convolutions
    VECTORISE
    for (i64 r = 0; r < t.n / 3; ++r) to[r] = Op::of(Op::of(from[3 * r], from[3 * r + 1]), from[3 * r + 2]);
  } else {
    for (i64 at = 0; at < t.n; at += t.width) *to++ = fold_run<Op>(from + at, t.width);
  }
}
// Whole matrices go straight to `to`. A larger one is cut into bands, each with totals of its own.
template <class Op, class T>
static inline void fold_columns(T* to, double* band, const T* from, const Tile& t, i64 band_begin) {
  if (!t.has_matrices()) {
    const i64 length = least(t.width, t.n);
    band += t.column;
    if (t.begin - band_begin < t.width)
      for (i64 i = 0; i < length; ++i) band[i] = Op::start;
    for (i64 at = 0; at < t.n; at += length)
      VECTORISE for (i64 i = 0; i < length; ++i) band[i] = Op::of(band[i], (double)from[at + i]);
    return;
  }
  T totals[WIDE_TILE + CHUNK];
  i64 count = 0;
  for (i64 at = 0; t.height > 1 && at < t.n; at += t.height * t.width, count += t.width)
    for (i64 c = 0; c < t.width; c += CHUNK) {
      T lanes[CHUNK];
      __builtin_memcpy(lanes, from + at + c, sizeof lanes);
      for (i64 r = 1; r < t.height; ++r)
        VECTORISE_FEW
        for (i64 i = 0; i < CHUNK; ++i) lanes[i] = Op::of(lanes[i], from[at + r * t.width + c + i]);
      __builtin_memcpy(totals + count + c, lanes, sizeof lanes);
    }
  __builtin_memcpy(to + t.matrix * t.width, count ? totals : from, (count ? count : t.n) * sizeof(T));
}
template <class Op, class T>
static void fold_bands(T* to, double* bands, i64 stack, i64 height, i64 width, const Blocks& blocks) {
  const i64 count = blocks.count();
  for (i64 m = 0; m < stack && height * width > WIDE_TILE; ++m, to += width, bands += count * width) {
    for (i64 b = 1; b < count; ++b)
      for (i64 i = 0; i < width; ++i) bands[i] = Op::of(bands[i], bands[b * width + i]);
    for (i64 i = 0; i < width; ++i) to[i] = bands[i];
  }
}
"""

SPARSE = """\
// The start of a row. From there on the hardware follows.
template <class T> static inline void prefetch_row(const T* row, i64 n) {
  for (i64 byte = 0; byte < least(n * sizeof(T), 512); byte += 64)
    __builtin_prefetch((const char*)row + byte);
}
// The entries are sorted by index. The first of each index sums its duplicates, in their original order.
template <class W, class T>
static inline void gather_entry(W* to, const T* values, const i64* indices, const i64* order, i64 entry,
                                i64 entries, i64 width, i64 n) {
  for (i64 i = 0; i < n; ++i) to[i] = widen(values[order[entry] * width + i]);
  for (i64 next = entry + 1; next < entries && indices[next] == indices[entry]; ++next) {
    prefetch_row(values + order[least(next + 4, entries - 1)] * width, n);
    for (i64 i = 0; i < n; ++i) to[i] += widen(values[order[next] * width + i]);
  }
}
"""
