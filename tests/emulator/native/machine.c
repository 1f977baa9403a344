/* Runs a launch: one program after another, and in each one warp after another from barrier to barrier. */
#include "machine.h"
#include <fenv.h>
#include <stdlib.h>
#include <string.h>

/* It is a NaN in every float type, a large integer, and an address that is misaligned and out of bounds. */
static const u64 POISON = 0x7ff57ff57ff57ff5;

_Noreturn void fail(Warp *warp, const Instruction *in, u32 lane, enum FaultKind kind, u64 address) {
  Launch *launch = warp->machine->launch;
  launch->fault.kind = kind;
  launch->fault.program = warp->machine->program;
  launch->fault.thread = warp->index * WARP_SIZE + lane;
  launch->fault.instruction = in - launch->code;
  launch->fault.address = address;
  longjmp(warp->machine->escape, 1);
}

static u64 on_both_halves(const Instruction *in, const u64 *x) {
  u64 result = 0, halves[4];
  for (int shift = 0; shift < 32; shift += 16) {
    for (int i = 0; i < in->operand_count; ++i) halves[i] = as_type(in->types[i], x[i] >> shift);
    result |= (in->scalar(in, halves) & 0xffff) << shift;
  }
  return result;
}

EXECUTE(each_lane) {
  static const int host_modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  u64 x[WARP_SIZE][4], *result = warp->registers[in->results[0]];
  for (int i = 0; i < in->operand_count; ++i) {
    const u64 *operand = warp->registers[in->operands[i]];
    Type type = in->is_packed ? (Type){32, UNSIGNED} : in->types[i];
    for (int lane = 0; lane < WARP_SIZE; ++lane) x[lane][i] = as_type(type, operand[lane]);
  }
  if (in->rounding) fesetround(host_modes[in->rounding]);
  if (in->is_packed)
    FOR_LANES(lane, lanes) result[lane] = on_both_halves(in, x[lane]);
  else
    FOR_LANES(lane, lanes) result[lane] = as_type(in->result_type, in->scalar(in, x[lane]));
  if (in->rounding) fesetround(FE_TONEAREST);
}

EXECUTE(jump) { FOR_LANES(lane, lanes) warp->next[lane] = warp->registers[in->operands[0]][lane]; }
EXECUTE(finish) { warp->live &= ~lanes; }
EXECUTE(barrier) { warp->is_at_barrier = true; }
EXECUTE(trap) { fail(warp, in, __builtin_ctz(lanes), TRAP, 0); }

/* Picks the least patient lanes, and of those the ones that are furthest behind. */
static u32 lanes_to_run(const Warp *warp) {
  const Instruction *code = warp->machine->launch->code;
  u64 best = UINT64_MAX;
  u32 group = 0;
  FOR_LANES(lane, warp->live) {
    u64 rank = (u64)code[warp->next[lane]].patience << 32 | warp->next[lane];
    if (rank < best) best = rank, group = 0;
    if (rank == best) group |= 1u << lane;
  }
  return group;
}

static u32 lanes_that_pass_the_guard(const Warp *warp, const Instruction *in, u32 group) {
  if (in->guard == ALWAYS) return group;
  u32 lanes = 0;
  for (int lane = 0; lane < WARP_SIZE; ++lane) lanes |= (u32)(warp->registers[in->guard][lane] & 1) << lane;
  return group & (in->guard_is_negated ? ~lanes : lanes);
}

static void run_to_a_barrier(Warp *warp) {
  Machine *machine = warp->machine;
  warp->is_at_barrier = false;
  while (warp->live && !warp->is_at_barrier) {
    u32 group = lanes_to_run(warp), first = __builtin_ctz(group), next = warp->next[first];
    /* A warp that is together needs no choice of lanes until something steers it. */
    for (bool chooses_again = false; !chooses_again;) {
      const Instruction *in = &machine->launch->code[next++];
      u32 lanes = lanes_that_pass_the_guard(warp, in, group);
      if (!machine->budget--) fail(warp, in, first, RUNAWAY, 0);
      chooses_again = in->steers || group != warp->live;
      if (chooses_again) FOR_LANES(lane, group) warp->next[lane] = next;
      if (!lanes) continue;
      if (in->patience == NEEDS_WHOLE_WARP && lanes != warp->live) fail(warp, in, first, DIVERGED, 0);
      in->execute(warp, in, lanes);
    }
  }
}

static void poison(u8 *memory, u64 size) {
  u64 at = 0;
  for (; at + 8 <= size; at += 8) memcpy(memory + at, &POISON, 8);
  memcpy(memory + at, &POISON, size - at);
}

static void reset(Warp *warp) {
  const Launch *launch = warp->machine->launch;
  poison(warp->local, (u64)launch->local_bytes * WARP_SIZE);
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    memcpy(warp->local + lane * launch->local_bytes, launch->arguments, launch->argument_bytes);
    warp->next[lane] = launch->entry;
    for (u32 axis = 0, rest = warp->machine->program; axis < 3; rest /= launch->grid[axis++])
      warp->registers[PROGRAM_X + axis][lane] = rest % launch->grid[axis];
  }
  warp->live = ~0u;
}

static void run_program(Machine *machine) {
  const Launch *launch = machine->launch;
  u32 count = launch->threads / WARP_SIZE;
  machine->budget = launch->instruction_limit;
  poison(machine->shared, launch->shared_bytes);
  for (u32 index = 0; index < count; ++index) reset(&machine->warps[index]);
  for (bool is_running = true; is_running;) {
    is_running = false;
    ++machine->phase;
    for (u32 turn = 0; turn < count; ++turn) {
      Warp *warp = &machine->warps[launch->backwards ? count - 1 - turn : turn];
      run_to_a_barrier(warp);
      is_running |= warp->live != 0;
    }
  }
}

static bool set_up_warp(Machine *machine, u32 index) {
  const Launch *launch = machine->launch;
  Warp *warp = &machine->warps[index];
  warp->machine = machine;
  warp->index = index;
  warp->registers = malloc(launch->register_count * sizeof *warp->registers);
  warp->local = malloc((u64)launch->local_bytes * WARP_SIZE + 1);
  if (!warp->registers || !warp->local) return false;
  for (u32 number = 0; number < launch->register_count; ++number) {
    u64 value = number < launch->constant_count ? launch->constants[number] : POISON;
    for (int lane = 0; lane < WARP_SIZE; ++lane) warp->registers[number][lane] = value;
  }
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    warp->registers[THREAD][lane] = index * WARP_SIZE + lane;
    warp->registers[LANE][lane] = lane;
    warp->registers[WARP][lane] = index;
    warp->registers[THREADS][lane] = launch->threads;
    for (int axis = 0; axis < 3; ++axis) warp->registers[GRID_X + axis][lane] = launch->grid[axis];
  }
  return true;
}

static void run_programs(Machine *machine) {
  const Launch *launch = machine->launch;
  u32 count = launch->grid[0] * launch->grid[1] * launch->grid[2];
  if (setjmp(machine->escape)) return;
  for (u32 turn = 0; turn < count; ++turn) {
    machine->program = launch->backwards ? count - 1 - turn : turn;
    run_program(machine);
  }
}

void run_launch(Launch *launch) {
  Machine machine = {.launch = launch, .shared = malloc(launch->shared_bytes + 1)};
  u32 warps = launch->threads / WARP_SIZE;
  bool is_ready = machine.shared;
  for (u32 index = 0; index < warps; ++index) is_ready &= set_up_warp(&machine, index);

  /* The caller may flush subnormals, and a card would not know of it. */
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  if (is_ready)
    run_programs(&machine);
  else
    launch->fault.kind = HOST_MEMORY;
  fesetenv(&callers);

  for (u32 index = 0; index < warps; ++index) {
    free(machine.warps[index].registers);
    free(machine.warps[index].local);
  }
  free(machine.shared);
  forget(&machine.global_shadow);
  forget(&machine.shared_shadow);
}
