/* Floating point. The caller has set the host's rounding mode to the instruction's.

Every type is computed in double and then narrowed. A double has more than twice the bits of a float, so
rounding twice does no harm to a sum, product, quotient or root. Where it would, the first rounding is to
odd, which keeps the trace of an inexact result for the second. */
#include "machine.h"
#include <math.h>

typedef union { u64 bits; double value; } Double;
typedef union { u32 bits; float value; } Single;

static int fraction_bits(Type type) {
  return type.bits == 64 ? 52 : type.bits == 32 ? 23 : type.family == BFLOAT ? 7 : 10;
}
static u64 sign_bit(Type type) { return (u64)1 << (type.bits - 1); }
static u64 infinity_bits(Type type) { return sign_bit(type) - ((u64)1 << fraction_bits(type)); }

static u64 flushed(const Instruction *in, Type type, u64 bits) {
  return in->flushes && !(bits & infinity_bits(type)) ? bits & sign_bit(type) : bits;
}

static double decode(Type type, u64 bits) {
  if (type.bits == 64) return (Double){bits}.value;
  if (type.bits == 32) return (Single){bits}.value;
  if (type.family == BFLOAT) return (Single){bits << 16}.value;
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                : exponent     ? ldexp(1024 + fraction, exponent - 25)
                               : ldexp(fraction, -24);
  return bits & 0x8000 ? -size : size;
}

static u64 encode_in_16_bits(Type type, double value, enum Rounding rounding) {
  u64 sign = signbit(value) ? 0x8000 : 0, infinity = infinity_bits(type);
  if (value == 0 || isinf(value)) return sign | (value == 0 ? 0 : infinity);
  int fraction = fraction_bits(type), lowest = type.family == BFLOAT ? -126 : -14, exponent = ilogb(value);
  if (exponent < lowest) exponent = lowest;
  /* The significand's leading bit adds one to the exponent's field, and so does a rounding that carries. */
  u64 significand = fabs(nearbyint(ldexp(value, fraction - exponent)));
  u64 size = ((u64)(exponent - lowest) << fraction) + significand;
  if (size < infinity) return sign | size;
  bool stays_finite = rounding == TOWARD_ZERO || rounding == (sign ? UP : DOWN);
  return sign | (infinity - stays_finite);
}

static u64 encode(Type type, double value, enum Rounding rounding) {
  if (type.bits == 64) return (Double){.value = value}.bits;
  if (isnan(value)) return sign_bit(type) - 1; /* A card has just one NaN for a narrow result. */
  return type.bits == 32 ? (Single){.value = value}.bits : encode_in_16_bits(type, value, rounding);
}

static double saturated(const Instruction *in, double value) {
  return !in->saturates ? value : value > 1 ? 1 : value > 0 ? value : 0;
}

static double operand(const Instruction *in, u64 bits) {
  return decode(in->types[0], flushed(in, in->types[0], bits));
}

static u64 result(const Instruction *in, double value) {
  return flushed(in, in->result_type, encode(in->result_type, saturated(in, value), in->rounding));
}

#define A operand(in, x[0])
#define B operand(in, x[1])
#define C operand(in, x[2])

SCALAR(float_add) { return result(in, A + B); }
SCALAR(float_sub) { return result(in, A - B); }
SCALAR(float_mul) { return result(in, A * B); }
SCALAR(float_div) { return result(in, A / B); }
SCALAR(float_rcp) { return result(in, 1 / A); }
SCALAR(float_sqrt) { return result(in, sqrt(A)); }

static double sum_rounded_to_odd(double a, double b) {
  Double sum = {.value = a + b};
  double b_part = sum.value - a, error = (a - (sum.value - b_part)) + (b - b_part);
  if (!isfinite(sum.value) || error == 0 || sum.bits & 1) return sum.value;
  return nextafter(sum.value, error > 0 ? INFINITY : -INFINITY);
}

SCALAR(float_fma) {
  if (in->result_type.bits == 64) return result(in, fma(A, B, C));
  if (in->result_type.bits == 32) return result(in, fmaf(A, B, C));
  return result(in, sum_rounded_to_odd(A * B, C));
}

SCALAR(float_neg) { return flushed(in, in->types[0], x[0]) ^ sign_bit(in->types[0]); }
SCALAR(float_abs) { return flushed(in, in->types[0], x[0]) & ~sign_bit(in->types[0]); }
SCALAR(float_copysign) { return (x[0] & sign_bit(in->types[0])) | (x[1] & ~sign_bit(in->types[0])); }

static u64 extreme(const Instruction *in, double a, double b, bool wants_least) {
  if (isnan(a) || isnan(b)) return result(in, in->keeps_nan ? NAN : isnan(a) ? b : a);
  bool is_a_least = a == b ? signbit(a) != 0 : a < b;
  return result(in, is_a_least == wants_least ? a : b);
}
SCALAR(float_min) { return extreme(in, A, B, true); }
SCALAR(float_max) { return extreme(in, A, B, false); }

static u64 extreme_size(const Instruction *in, const u64 *x, bool wants_least) {
  u64 size = extreme(in, fabs(A), fabs(B), wants_least);
  return size > infinity_bits(in->types[0]) ? size : size | ((x[0] ^ x[1]) & sign_bit(in->types[0]));
}
SCALAR(float_min_xorsign) { return extreme_size(in, x, true); }
SCALAR(float_max_xorsign) { return extreme_size(in, x, false); }

SCALAR(float_compare) {
  double a = A, b = B;
  return (in->outcomes & (a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED)) != 0;
}

SCALAR(test_finite) { return isfinite(A) != 0; }
SCALAR(test_infinite) { return isinf(A) != 0; }
SCALAR(test_number) { return !isnan(A); }
SCALAR(test_notanumber) { return isnan(A) != 0; }

/* In a conversion, `.ftz` concerns only the side that is a float32. */
static double converted_operand(const Instruction *in, u64 bits) {
  return in->types[0].bits == 32 ? operand(in, bits) : decode(in->types[0], bits);
}

SCALAR(float_to_float) {
  u64 bits = encode(in->result_type, saturated(in, converted_operand(in, x[0])), in->rounding);
  return in->result_type.bits == 32 ? flushed(in, in->result_type, bits) : bits;
}

SCALAR(float_to_whole_float) { return result(in, nearbyint(A)); }

SCALAR(float_to_integer) {
  Type type = in->result_type;
  double value = nearbyint(converted_operand(in, x[0]));
  if (isnan(value)) return type.bits == 64 || in->types[0].bits == 64 ? sign_bit(type) : 0;
  double half_range = sign_bit(type);
  if (type.family == UNSIGNED) return value <= 0 ? 0 : value >= 2 * half_range ? UINT64_MAX : (u64)value;
  return value <= -half_range ? sign_bit(type) : value >= half_range ? sign_bit(type) - 1 : (u64)(i64)value;
}

SCALAR(integer_to_float) {
  bool is_negative = in->types[0].family == SIGNED && (i64)x[0] < 0;
  u64 size = is_negative ? -x[0] : x[0];
  if (in->result_type.bits < 64 && size >> 53 && size & 2047) size = (size & ~(u64)2047) | 2048;
  /* Both parts are exact, so their sum is the only rounding. */
  double high = (u32)(size >> 32) * 0x1p32, low = (u32)size;
  return result(in, !size ? 0 : is_negative ? -high - low : high + low);
}

/* Gives one of the two floats around an inexact value, as a hash of it decides. The error is under 1 ulp. */
static u64 roughly(const Instruction *in, double value) {
  float nearest = value;
  bool errs = (Double){.value = value}.bits * 0x9e3779b97f4a7c15 >> 62 == 0;
  if (!errs || nearest == value || !isnormal(nearest)) return result(in, value);
  float other = nextafterf(nearest, value > nearest ? INFINITY : -INFINITY);
  return result(in, isnormal(other) ? other : nearest);
}

SCALAR(rough_rcp) { return roughly(in, 1 / A); }
SCALAR(rough_sqrt) { return roughly(in, sqrt(A)); }
SCALAR(rough_rsqrt) { return roughly(in, 1 / sqrt(A)); }
SCALAR(rough_ex2) { return roughly(in, exp2(A)); }
SCALAR(rough_lg2) { return roughly(in, log2(A)); }
SCALAR(rough_sin) { return roughly(in, sin(A)); }
SCALAR(rough_cos) { return roughly(in, cos(A)); }
SCALAR(rough_tanh) { return roughly(in, tanh(A)); }

/* A card multiplies by a rounded reciprocal, so even a quotient that a float can hold may be off. */
SCALAR(full_div) {
  int exponent = 0;
  float reciprocal = 1 / frexp(B, &exponent);
  return result(in, ldexp(A * reciprocal, -exponent));
}
SCALAR(rough_div) { return fabs(B) > 0x1p126 ? result(in, A * copysign(0, B)) : full_div(in, x); }

SCALAR(double_rsqrt) { return result(in, 1 / sqrt(A)); }

/* These read and write only the upper word of a double. They seed libdevice's Newton steps. */
static const u64 UPPER_WORD = 0xffffffff00000000;
static u64 coarsely(const Instruction *in, double value) {
  return isnan(value) ? UPPER_WORD >> 1 & UPPER_WORD : result(in, value) & UPPER_WORD;
}
SCALAR(coarse_rcp) { return coarsely(in, 1 / operand(in, x[0] & UPPER_WORD)); }
SCALAR(coarse_rsqrt) { return coarsely(in, 1 / sqrt(operand(in, x[0] & UPPER_WORD))); }
