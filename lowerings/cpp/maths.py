"""Exponentials and logarithms of float32 that a compiler can vectorise.

One call into the C library would keep a whole loop scalar. These have no branch, and work in float64, so
that a short series leaves an error far below the rounding of the result.
"""

OPS = ("exp", "exp2", "expm1", "log", "log2", "log1p", "pow", "tanh", "sigmoid")

# This part needs BASICS.
SOURCE = """\
#define INLINE static inline __attribute__((always_inline))
typedef unsigned long long u64;
const double LN2 = 0.6931471805599453, LOG2E = 1.4426950408889634, INF = __builtin_inf();
// Adding this leaves a small number's nearest integer in the low bits.
const double SHIFT = 0x1.8p52;

// Gives `scale` and `rest` with exp(x) = scale * (1 + rest). Beyond the bounds, a float32 is 0 or infinite.
INLINE void split_exp(double x, double& scale, double& rest) {
  x = pick(x > 120, 120.0, pick(x < -120, -120.0, x));
  const double shifted = x * LOG2E + SHIFT, t = x - (shifted - SHIFT) * LN2, t2 = t * t;
  scale = __builtin_bit_cast(double, (__builtin_bit_cast(u64, shifted) + 1023) << 52);
  const double high = (1. / 720 + t * (1. / 5040)) + t2 * (1. / 40320);
  rest = t + t2 * ((1. / 2 + t * (1. / 6)) + t2 * ((1. / 24 + t * (1. / 120)) + t2 * high));
}
INLINE double wide_exp(double x) {
  double scale, rest;
  split_exp(x, scale, rest);
  return scale * (1 + rest);
}
INLINE double wide_expm1(double x) {
  double scale, rest;
  split_exp(x, scale, rest);
  return scale * rest + (scale - 1);
}
// Every float32 above zero is a normal float64: a power of two, times a number near one.
INLINE double wide_log(double x) {
  const u64 ROOT_OF_HALF = 0x3fe6a09e667f3bcdull, ONE = 0x3ff0000000000000ull, FRACTION = (1ull << 52) - 1;
  const u64 bits = __builtin_bit_cast(u64, x) + (ONE - ROOT_OF_HALF);
  const u64 shifted = __builtin_bit_cast(u64, SHIFT) + (bits >> 52);
  const double power = __builtin_bit_cast(double, shifted) - (SHIFT + 1023);
  const double near = __builtin_bit_cast(double, (bits & FRACTION) + ROOT_OF_HALF);
  const double s = (near - 1) / (near + 1), s2 = s * s, s4 = s2 * s2;
  const double sum = (2 + s2 * (2. / 3)) + s4 * ((2. / 5 + s2 * (2. / 7)) + s4 * (2. / 9 + s2 * (2. / 11)));
  const double special = pick(x == 0, -INF, pick(x < 0, __builtin_nan(""), x));
  return pick((x > 0) & (x < INF), power * LN2 + s * sum, special);
}
INLINE float vector_exp(float x) { return (float)wide_exp(x); }
INLINE float vector_exp2(float x) { return (float)wide_exp(x * LN2); }
INLINE float vector_expm1(float x) { return pick(x == 0, x, (float)wide_expm1(x)); }
INLINE float vector_log(float x) { return (float)wide_log(x); }
INLINE float vector_log2(float x) { return (float)(wide_log(x) * LOG2E); }
INLINE float vector_log1p(float x) {
  return pick(__builtin_fabsf(x) < 0x1p-26f, x, (float)wide_log(1.0 + x));
}
INLINE float vector_sigmoid(float x) { return (float)(1 / (1 + wide_exp(-x))); }
INLINE float vector_tanh(float x) {
  const double rest = wide_expm1(2.0 * __builtin_fabsf(x));
  return __builtin_copysignf((float)(rest / (rest + 2)), x);
}
INLINE float vector_pow(float x, float y) {
  const float size = __builtin_fabsf(x), result = (float)wide_exp(y * wide_log(size));
  const bool is_whole = __builtin_truncf(y) == y, is_odd = is_whole & (__builtin_truncf(y / 2) != y / 2);
  const float unit = pick((size == 1) & (y == y), 1.f, result);
  const float with_sign = pick(is_odd, __builtin_copysignf(unit, x), unit);
  const bool has_no_value = (x < 0) & (size < __builtin_inff()) & !is_whole;
  return pick((y == 0) | (x == 1), 1.f, pick(has_no_value, __builtin_nanf(""), with_sign));
}
"""
