/* What the parts of the machine share. layout.py mirrors the structures that Python fills or reads. */
#pragma once
#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int64_t i64;

enum { WARP_SIZE = 32 };
enum Family { UNSIGNED, SIGNED, FLOAT, BFLOAT };
enum Rounding { NEAREST, TOWARD_ZERO, DOWN, UP };
enum Space { GENERIC, GLOBAL, SHARED, LOCAL };
enum Outcome { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

/* Lanes that have parted go on in this order, so that they meet again before a store or an exchange. */
enum Patience { GOES_AHEAD, PREFERS_COMPANY, NEEDS_WHOLE_WARP };

/* Every kernel's registers start with these. Its constants and then its variables follow. */
enum FixedRegister { ALWAYS, THREAD, LANE, WARP, THREADS, PROGRAM_X, GRID_X = PROGRAM_X + 3 };

enum FaultKind {
  NO_FAULT,
  MISALIGNED,
  LOAD_OUTSIDE,
  STORE_OUTSIDE,
  READ_ONLY,
  SHARED_OUTSIDE,
  LOCAL_OUTSIDE,
  PROGRAM_RACE,
  WARP_RACE,
  RUNAWAY,
  DIVERGED,
  TRAP,
  HOST_MEMORY,
};

typedef struct { u8 bits, family; } Type;
typedef struct Instruction Instruction;
typedef struct Warp Warp;

/* An Execute acts on some lanes of a warp. The commonest, `each_lane`, applies a Scalar to each of them. */
typedef void Execute(Warp *warp, const Instruction *in, u32 lanes);
typedef u64 Scalar(const Instruction *in, const u64 *x);
#define EXECUTE(name) void name(Warp *warp, const Instruction *in, u32 lanes)
#define SCALAR(name) u64 name(const Instruction *in, const u64 *x)

struct Instruction {
  Execute *execute;
  Scalar *scalar;
  i64 offset; /* It is added to an address. */
  u32 guard, results[8], operands[9]; /* These are numbers of registers. */
  u8 result_count, operand_count;
  Type result_type, types[4];
  u8 rounding, space, patience;
  u8 outcomes; /* A comparison is true for these. */
  bool guard_is_negated, steers, is_packed, flushes, saturates, keeps_nan;
};

typedef struct { u64 start, end; } Span;
typedef struct { const Span *items; u64 count; } Spans; /* They are sorted and do not touch. */

/* A phase is the stretch of one program between two barriers. Phases count from 1 through a whole launch. */
typedef struct { u32 phase, program, thread : 10, instruction : 22; } Access;

typedef struct {
  u32 kind, program, thread, instruction;
  u64 address;
  Access rival;
} Fault;

typedef struct {
  const Instruction *code;
  const u64 *constants; /* The first registers start with these values, and the others with poison. */
  const u8 *arguments; /* Each thread's local memory starts with these bytes. */
  Spans readable, writable;
  u64 instruction_limit;
  u32 entry, constant_count, register_count, argument_bytes, local_bytes, shared_bytes;
  u32 global_grain, shared_grain; /* No store to that space is narrower than this. */
  u32 grid[3], threads;
  bool backwards, checks_races;
  Fault fault;
} Launch;

enum { SHADOW_BUCKETS = 4096 };
typedef struct { struct ShadowPage *buckets[SHADOW_BUCKETS]; } Shadow;

struct Warp {
  struct Machine *machine;
  u64 (*registers)[WARP_SIZE];
  u8 *local;
  u32 index, live, next[WARP_SIZE];
  bool is_at_barrier;
};

typedef struct Machine {
  Launch *launch;
  Warp warps[32];
  u8 *shared;
  u32 program, phase;
  u64 budget;
  Shadow global_shadow, shared_shadow;
  jmp_buf escape;
} Machine;

#define FOR_LANES(lane, lanes) \
  for (u32 rest = (lanes), lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

/* Keeps the bits that `type` has, and extends them to 64 as its sign demands. */
static inline u64 as_type(Type type, u64 value) {
  int spare = 64 - type.bits;
  return type.family == SIGNED ? (u64)((i64)(value << spare) >> spare) : value << spare >> spare;
}

_Noreturn void fail(Warp *warp, const Instruction *in, u32 lane, enum FaultKind kind, u64 address);

/* Notes an access, and fails if it races. `stored` is null for a load, and `present` is the memory itself. */
void watch(Warp *warp, const Instruction *in, u32 lane, enum Space space, u64 address, u32 size,
           const u8 *present, const u8 *stored);
void forget(Shadow *shadow);
