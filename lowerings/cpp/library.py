"""The C++ that generated kernels call. A kernel includes only the parts that it needs."""

from ..ir import rounding

BASICS = """\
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
template <i64 N, class T> static inline void prefetch(const T* tile) {
  for (i64 byte = 0; byte < N * (i64)sizeof(T); byte += 64)
    __builtin_prefetch((const char*)tile + 2048 + byte);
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

# Compilers do not vectorise float16 casts on x86, so such operands pass through small float tiles.
FLOAT16 = """\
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

NOISE = (
    "static inline unsigned mixed(unsigned x) {\n"
    + "".join(f"  x = (x ^ (x >> {shift})) * {multiplier}u;\n" for shift, multiplier in rounding.ROUNDS)
    + f"  return x ^ (x >> {rounding.LAST_SHIFT});\n"
    + """\
}
static inline float round_by(float x, unsigned noise) {
  const unsigned bits = x != x ? 0x7fc00000u : __builtin_bit_cast(unsigned, x) + noise;
  return __builtin_bit_cast(float, bits & 0xffff0000u);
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
template <class Op> static double pairwise(const double* values, i64 n) {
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
#pragma omp simd
    for (i64 i = 0; i < 16; ++i) lanes[i] = Op::of(lanes[i], from[at + i]);
  T total = Op::start;
  if (at) {
#pragma omp simd
    for (i64 i = 0; i < 8; ++i) lanes[i] = Op::of(lanes[i], lanes[i + 8]);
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
#pragma omp simd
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
#pragma omp simd
      for (i64 i = 0; i < length; ++i) band[i] = Op::of(band[i], (double)from[at + i]);
    return;
  }
  T totals[WIDE_TILE + CHUNK];
  i64 count = 0;
  for (i64 at = 0; t.height > 1 && at < t.n; at += t.height * t.width, count += t.width)
    for (i64 c = 0; c < t.width; c += CHUNK) {
      T lanes[CHUNK];
      __builtin_memcpy(lanes, from + at + c, sizeof lanes);
      for (i64 r = 1; r < t.height; ++r)
#pragma omp simd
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
