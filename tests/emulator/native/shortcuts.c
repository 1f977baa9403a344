/* Faster forms of the commonest instructions.

Each form calls the same Scalar as `each_lane` would, but with types that the C compiler knows and without
modifiers. So it cannot mean anything else, and most of it folds away. */
#include "machine.h"
#include <string.h>

#define NONE {0, UNSIGNED}
#define P {1, UNSIGNED}
#define U16 {16, UNSIGNED}
#define U32 {32, UNSIGNED}
#define U64 {64, UNSIGNED}
#define S32 {32, SIGNED}
#define S64 {64, SIGNED}
#define F32 {32, FLOAT}
#define F64 {64, FLOAT}

/* Each entry is a Scalar, the type of its result, and the types of up to three operands. */
#define FORMS(X) \
  X(copy, U32, U32, NONE, NONE) X(copy, U64, U64, NONE, NONE) \
  X(copy, U64, U32, NONE, NONE) X(copy, S64, S32, NONE, NONE) X(copy, U32, U64, NONE, NONE) \
  X(copy, U32, U16, NONE, NONE) \
  X(choose, U32, U32, U32, P) X(choose, F32, F32, F32, P) X(choose, F64, F64, F64, P) \
  X(integer_add, S32, S32, S32, NONE) X(integer_add, S64, S64, S64, NONE) \
  X(integer_mul, S32, S32, S32, NONE) X(integer_mul, S64, S32, S32, NONE) \
  X(integer_mul, S64, S64, S64, NONE) X(integer_mul, U64, U32, U32, NONE) \
  X(integer_and, P, P, P, NONE) X(integer_and, U32, U32, U32, NONE) X(integer_and, U64, U64, U64, NONE) \
  X(integer_or, U32, U32, U32, NONE) X(integer_or, U64, U64, U64, NONE) X(integer_xor, U32, U32, U32, NONE) \
  X(integer_shl, U32, U32, U32, NONE) X(integer_shl, U64, U64, U32, NONE) \
  X(integer_shr, U32, U32, U32, NONE) X(integer_shr, U32, U64, U32, NONE) \
  X(integer_compare, P, U32, U32, NONE) X(integer_compare, P, S32, S32, NONE) \
  X(integer_compare, P, U64, U64, NONE) X(integer_compare, P, S64, S64, NONE) \
  X(float_add, F32, F32, F32, NONE) X(float_sub, F32, F32, F32, NONE) X(float_mul, F32, F32, F32, NONE) \
  X(float_div, F32, F32, F32, NONE) X(float_sqrt, F32, F32, NONE, NONE) X(float_compare, P, F32, F32, NONE) \
  X(float_add, F64, F64, F64, NONE) X(float_mul, F64, F64, F64, NONE) X(float_fma, F64, F64, F64, F64) \
  X(float_to_float, F32, F64, NONE, NONE) X(float_to_float, F64, F32, NONE, NONE)

static inline u64 as_operand(Type type, u64 value) { return type.bits ? as_type(type, value) : 0; }

#define DEFINE(scalar, R, A, B, C) \
  __attribute__((flatten)) static EXECUTE(scalar##_##R##A##B##C) { \
    const Instruction form = {.result_type = R, .types = {A, B, C}, .outcomes = in->outcomes}; \
    const u64 *a = warp->registers[in->operands[0]], *b = warp->registers[in->operands[1]]; \
    const u64 *c = warp->registers[in->operands[2]]; \
    u64 *results = warp->registers[in->results[0]]; \
    FOR_LANES(lane, lanes) { \
      u64 x[3] = {as_operand((Type)A, a[lane]), as_operand((Type)B, b[lane]), as_operand((Type)C, c[lane])}; \
      results[lane] = as_type((Type)R, scalar(&form, x)); \
    } \
  }
FORMS(DEFINE)

#define DESCRIBE(scalar, R, A, B, C) {scalar##_##R##A##B##C, scalar, R, {A, B, C}},
static const struct {
  Execute *execute;
  Scalar *scalar;
  Type result_type, types[4];
} forms[] = {FORMS(DESCRIBE)};

void take_shortcuts(Instruction *code, u32 count) {
  for (Instruction *in = code; in < code + count; ++in) {
    if (in->execute != each_lane) continue;
    if (in->rounding || in->is_packed || in->flushes || in->saturates || in->keeps_nan) continue;
    for (u32 n = 0; n < sizeof forms / sizeof *forms; ++n)
      if (forms[n].scalar == in->scalar && !memcmp(&forms[n].result_type, &in->result_type, sizeof(Type)) &&
          !memcmp(forms[n].types, in->types, sizeof in->types))
        in->execute = forms[n].execute;
  }
}
