"""The C++ that reads and writes the formats of `ir/packing.py`."""

from ..ir import packing

# Codes pass through tiles of floats, so that the loop over a tile has vectors of one width.
CODES = (
    f"const i64 CODE_BLOCK = {packing.BLOCK};\nconst int DROPPED_BITS = {packing.DROPPED_BITS};\n"
    + """\
typedef signed char Signed;
typedef unsigned char Unsigned;
template <class Code> constexpr bool HAS_SIGN = (Code)-1 < 0;
template <class Code> constexpr int TOP = HAS_SIGN<Code> ? 127 : 255;
const int SIGN_BIT = ~0x7fffffff;
static inline i64 whole_blocks(i64 point) { return parts(point, CODE_BLOCK) * CODE_BLOCK; }
static inline int larger(int a, int b) { return a > b ? a : b; }
static inline int level_of(float x) { return (__builtin_bit_cast(int, x) & ~SIGN_BIT) >> DROPPED_BITS; }

template <class Code> static inline void decode_block(float* to, const Code* codes, int scale, i64 n) {
  VECTORISE_FEW for (i64 i = 0; i < n; ++i) {
    const int code = codes[i], size = code & TOP<Code>, bits = (size + scale) << DROPPED_BITS;
    to[i] = __builtin_bit_cast(float, HAS_SIGN<Code> ? (size ? bits : 0) | (code & SIGN_BIT) : bits);
  }
}
// It returns the block's scale.
template <class Code> static inline int encode_block(const float* from, Code* codes, i64 n) {
  int largest = 0;
  VECTORISE_FEW for (i64 i = 0; i < n; ++i) largest = larger(largest, level_of(from[i]));
  const int scale = larger(largest - TOP<Code>, 0);
  VECTORISE_FEW for (i64 i = 0; i < n; ++i) {
    const int sign = HAS_SIGN<Code> ? __builtin_bit_cast(int, from[i]) >> 24 & 0x80 : 0;
    codes[i] = larger(level_of(from[i]) - scale, 0) | sign;
  }
  return scale;
}

#if defined(__AVX2__) && !defined(__AVX512BW__)
#define HAS_ONLY_AVX2
// AVX2 packs within each half of a vector. Compilers restore the order after each step, and this only once.
typedef int Ints __attribute__((vector_size(32), aligned(1), may_alias));
typedef unsigned short Shorts __attribute__((vector_size(32)));
#define INSTRUCTION(name) \\
  template <class A, class B> static inline Shorts name(A a, B b) { \\
    Shorts result; \\
    __asm__(#name " %2, %1, %0" : "=x"(result) : "x"(a), "x"(b)); \\
    return result; \\
  }
INSTRUCTION(vpermd) INSTRUCTION(vpsignw) INSTRUCTION(vpmaxuw) INSTRUCTION(vpsubusw)
INSTRUCTION(vpunpcklbw) INSTRUCTION(vpunpckhbw) INSTRUCTION(vpunpcklwd) INSTRUCTION(vpunpckhwd)
INSTRUCTION(vpackssdw) INSTRUCTION(vpacksswb) INSTRUCTION(vpackuswb)

template <class Code>
static inline void decode_whole_block(float* to, const Code* codes, unsigned short scale) {
  const Shorts zero = {};
  for (int at = 0; at < CODE_BLOCK; at += 32) {
    const Shorts bytes = vpermd(Ints{0, 2, 4, 6, 1, 3, 5, 7}, *(const Ints*)(codes + at));
    const Shorts sizes = HAS_SIGN<Code> ? bytes & 0x7f7f : bytes, signs = bytes ^ sizes;
    for (int half = 0; half < 2; ++half) {
      const Shorts size = half ? vpunpckhbw(sizes, zero) : vpunpcklbw(sizes, zero);
      Shorts upper = (size + scale) << (DROPPED_BITS - 16);
      if (HAS_SIGN<Code>)
        upper = vpsignw(upper, size) | (half ? vpunpckhbw(zero, signs) : vpunpcklbw(zero, signs));
      Ints* const floats = (Ints*)(to + at + 16 * half);
      floats[0] = (Ints)vpunpcklwd(zero, upper), floats[1] = (Ints)vpunpckhwd(zero, upper);
    }
  }
}
template <class Code> static inline int encode_whole_block(const float* from, Code* codes) {
  const Ints* const bits = (const Ints*)from;
  Shorts with_sign[4], levels[4];
  for (int k = 0; k < 4; ++k) {
    with_sign[k] = vpackssdw(bits[2 * k] >> DROPPED_BITS, bits[2 * k + 1] >> DROPPED_BITS);
    levels[k] = with_sign[k] & 0x7ff;
  }
  Shorts largest = vpmaxuw(vpmaxuw(levels[0], levels[1]), vpmaxuw(levels[2], levels[3]));
  largest = vpmaxuw(largest, vpermd(Ints{4, 5, 6, 7, 0, 1, 2, 3}, largest));
  Shorts scales;  // The one instruction that reduces a vector finds its least lane.
  __asm__("vphminposuw %x1, %x0; vpbroadcastw %x0, %0" : "=x"(scales) : "x"(~largest));
  scales = vpsubusw(~scales, Shorts{} + (unsigned short)TOP<Code>);
  for (int k = 0; k < 4; k += 2) {
    Shorts bytes = vpackuswb(vpsubusw(levels[k], scales), vpsubusw(levels[k + 1], scales));
    if (HAS_SIGN<Code>) bytes |= vpacksswb(with_sign[k], with_sign[k + 1]) & 0x8080;
    *(Ints*)(codes + 16 * k) = (Ints)vpermd(Ints{0, 4, 1, 5, 2, 6, 3, 7}, bytes);
  }
  return scales[0];
}
#else
template <class Code> static inline void decode_whole_block(float* to, const Code* codes, int scale) {
  decode_block(to, codes, scale, CODE_BLOCK);
}
template <class Code> static inline int encode_whole_block(const float* from, Code* codes) {
  return encode_block(from, codes, CODE_BLOCK);
}
#endif

// Only the end of a tensor needs these. Inlined, they would make the build slow.
template <class Code>
__attribute__((noinline)) static void decode_rest(float* to, const Code* codes, int scale, i64 n) {
  decode_block(to, codes, scale, n);
}
template <class Code>
__attribute__((noinline)) static int encode_rest(const float* from, Code* codes, i64 n) {
  return encode_block(from, codes, n);
}
template <class Code> static inline void decode(float* to, const Code* codes, const short* scales, i64 n) {
  i64 at = 0;
  for (; at + CODE_BLOCK <= n; at += CODE_BLOCK) decode_whole_block(to + at, codes + at, *scales++);
  if (at < n) decode_rest(to + at, codes + at, *scales, n - at);
}
template <class Code> static inline void encode(const float* from, Code* codes, short* scales, i64 n) {
  i64 at = 0;
  for (; at + CODE_BLOCK <= n; at += CODE_BLOCK) *scales++ = encode_whole_block(from + at, codes + at);
  if (at < n) *scales = encode_rest(from + at, codes + at, n - at);
}
"""
)

REMAINDERS = """\
static inline unsigned widen(short x) { return x; }
static inline float with_remainder(float narrow, unsigned rest) {
  const float whole = __builtin_bit_cast(float, __builtin_bit_cast(unsigned, narrow) + rest);
  return whole != whole ? narrow : whole;
}
static inline float upper_half(float x) {
  const unsigned bits = x != x ? 0x7fc00000u : __builtin_bit_cast(unsigned, x) + 0x8000u;
  return __builtin_bit_cast(float, bits & 0xffff0000u);
}
"""

# Beside codes, bfloat16 operands pass through tiles too. Otherwise the loop runs out of registers on AVX2.
# This part needs the other two.
HALVES = """\
#ifdef HAS_ONLY_AVX2
typedef short Halves __attribute__((vector_size(32), aligned(2), may_alias));
INSTRUCTION(vpshufb) INSTRUCTION(vpunpcklqdq) INSTRUCTION(vpunpckhqdq)
template <class V> static inline Halves swap_middle(V x) {
  return (Halves)vpermd(Ints{0, 1, 4, 5, 2, 3, 6, 7}, x);
}
static inline void interleave(float* to, Halves lower, Halves upper) {
  ((Ints*)to)[0] = (Ints)vpunpcklwd(lower, upper), ((Ints*)to)[1] = (Ints)vpunpckhwd(lower, upper);
}
#endif
static inline void widen_tile(float* to, const bf16* from, i64 n) {
  i64 i = 0;
#ifdef HAS_ONLY_AVX2
  for (; i + 16 <= n; i += 16) interleave(to + i, Halves{}, swap_middle(*(const Halves*)(from + i)));
#endif
  VECTORISE_FEW for (i64 k = i; k < n; ++k) to[k] = widen(from[k]);
}
static inline void join_tile(float* to, const bf16* weights, const short* rests, i64 n) {
  i64 i = 0;
#ifdef HAS_ONLY_AVX2
  for (; i + 16 <= n; i += 16) {
    const Halves upper = *(const Halves*)(weights + i), rest = *(const Halves*)(rests + i);
    const Halves size = upper & 0x7fff, borrow = rest >> 15;
    const Halves gives_nan = (borrow & (size == 0)) | (~borrow & (size >= 0x7f80));
    interleave(to + i, swap_middle(rest & ~gives_nan), swap_middle(upper + (borrow & ~gives_nan)));
  }
#endif
  VECTORISE_FEW for (i64 k = i; k < n; ++k) to[k] = with_remainder(widen(weights[k]), widen(rests[k]));
}
// Its NaNs must be plain.
static inline void split_tile(const float* from, bf16* weights, short* rests, i64 n) {
  i64 i = 0;
#ifdef HAS_ONLY_AVX2
  const Ints lower_first = {0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a,
                            0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a};
  for (; i + 16 <= n; i += 16) {
    const Ints* const bits = (const Ints*)(from + i);
    const Shorts first = vpshufb(bits[0], lower_first), second = vpshufb(bits[1], lower_first);
    const Halves rest = *(Halves*)(rests + i) = swap_middle(vpunpcklqdq(first, second));
    *(Halves*)(weights + i) = swap_middle(vpunpckhqdq(first, second)) - (rest >> 15);
  }
#endif
  VECTORISE_FEW for (i64 k = i; k < n; ++k) {
    narrow_exactly(weights[k], upper_half(from[k]));
    rests[k] = __builtin_bit_cast(unsigned, from[k]);
  }
}
"""
