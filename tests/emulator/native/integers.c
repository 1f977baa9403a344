/* Integer and bit operations. Operands arrive extended to 64 bits, and the caller narrows the result. */
#include "machine.h"

static bool is_signed(const Instruction *in) { return in->types[0].family == SIGNED; }
static bool is_less(const Instruction *in, u64 a, u64 b) { return is_signed(in) ? (i64)a < (i64)b : a < b; }
static u64 low_bits(u32 count) { return count < 64 ? ((u64)1 << count) - 1 : UINT64_MAX; }

SCALAR(copy) { return x[0]; }
SCALAR(choose) { return x[2] ? x[0] : x[1]; }
SCALAR(concatenate) {
  u64 result = 0;
  for (int i = 0; i < in->operand_count; ++i) result |= x[i] << i * in->types[0].bits;
  return result;
}

SCALAR(integer_add) { return x[0] + x[1]; }
SCALAR(integer_sub) { return x[0] - x[1]; }
SCALAR(integer_mul) { return x[0] * x[1]; }
SCALAR(integer_neg) { return -x[0]; }
SCALAR(integer_abs) { return (i64)x[0] < 0 ? -x[0] : x[0]; }
SCALAR(integer_min) { return is_less(in, x[0], x[1]) ? x[0] : x[1]; }
SCALAR(integer_max) { return is_less(in, x[0], x[1]) ? x[1] : x[0]; }
SCALAR(integer_compare) {
  return (in->outcomes & (x[0] == x[1] ? EQUAL : is_less(in, x[0], x[1]) ? LESS : GREATER)) != 0;
}

SCALAR(integer_mul_high) {
  int bits = in->types[0].bits;
  if (is_signed(in)) return (__int128)(i64)x[0] * (i64)x[1] >> bits;
  return (unsigned __int128)x[0] * x[1] >> bits;
}

/* A card does not trap on a zero divisor, and lanes that are masked off often have one. */
SCALAR(integer_div) {
  if (!x[1]) return UINT64_MAX;
  if (!is_signed(in)) return x[0] / x[1];
  return (i64)x[1] == -1 ? -x[0] : (u64)((i64)x[0] / (i64)x[1]);
}
SCALAR(integer_rem) { return x[1] ? x[0] - integer_div(in, x) * x[1] : UINT64_MAX; }

/* The third operand is the carry or borrow that comes in. */
SCALAR(add_with_carry) { return x[0] + x[1] + x[2]; }
SCALAR(sub_with_carry) { return x[0] - x[1] - x[2]; }
SCALAR(carry_of_add) { return ((unsigned __int128)x[0] + x[1] + x[2]) >> in->types[0].bits; }
SCALAR(carry_of_sub) { return x[0] < (unsigned __int128)x[1] + x[2]; }

SCALAR(integer_saturate) {
  bool is_target_signed = in->result_type.family == SIGNED;
  u64 highest = low_bits(in->result_type.bits - is_target_signed);
  i64 lowest = is_target_signed ? ~highest : 0;
  if (is_signed(in) && (i64)x[0] < 0) return (i64)x[0] < lowest ? (u64)lowest : x[0];
  return x[0] > highest ? highest : x[0];
}

SCALAR(integer_and) { return x[0] & x[1]; }
SCALAR(integer_or) { return x[0] | x[1]; }
SCALAR(integer_xor) { return x[0] ^ x[1]; }
SCALAR(integer_not) { return ~x[0]; }
SCALAR(integer_popc) { return __builtin_popcountll(x[0]); }
SCALAR(integer_clz) { return in->types[0].bits - (x[0] ? 64 - __builtin_clzll(x[0]) : 0); }
SCALAR(integer_brev) {
  u64 result = 0;
  for (int bit = 0; bit < in->types[0].bits; ++bit) result = result << 1 | (x[0] >> bit & 1);
  return result;
}

SCALAR(integer_shl) { return x[1] < 64 ? x[0] << x[1] : 0; }
SCALAR(integer_shr) {
  if (is_signed(in)) return (i64)x[0] >> (x[1] < 64 ? x[1] : 63);
  return x[1] < 64 ? x[0] >> x[1] : 0;
}

static u32 funnel_distance(const Instruction *in, u64 asked) {
  return in->saturates && asked >= 32 ? 32 : asked % 32;
}
SCALAR(funnel_l) { return (x[1] << 32 | x[0]) << funnel_distance(in, x[2]) >> 32; }
SCALAR(funnel_r) { return (x[1] << 32 | x[0]) >> funnel_distance(in, x[2]); }

SCALAR(extract_field) {
  u32 length = x[2] & 255;
  u64 field = integer_shr(in, (u64[]){x[0], x[1] & 255});
  if (!length) return 0;
  return length < 64 ? as_type((Type){length, in->types[0].family}, field) : field;
}

SCALAR(insert_field) {
  u32 start = x[2] & 255;
  if (start >= 64) return x[1];
  u64 mask = low_bits(x[3] & 255) << start;
  return (x[1] & ~mask) | (x[0] << start & mask);
}

SCALAR(permute_bytes) {
  u64 bytes = x[1] << 32 | x[0], result = 0;
  for (int place = 0; place < 4; ++place) {
    u32 selector = x[2] >> 4 * place, byte = bytes >> 8 * (selector & 7) & 255;
    if (selector & 8) byte = byte & 128 ? 255 : 0;
    result |= byte << 8 * place;
  }
  return result;
}

SCALAR(look_up_bits) {
  u64 result = 0;
  for (int row = 0; row < 8; ++row)
    if (x[3] >> row & 1)
      result |= (row & 4 ? x[0] : ~x[0]) & (row & 2 ? x[1] : ~x[1]) & (row & 1 ? x[2] : ~x[2]);
  return result;
}
