/* Loads and stores. Each is checked before it touches anything. The host is taken to be little-endian. */
#include "machine.h"
#include <string.h>

/* A generic address carries its space in the top byte. A global one has 0 there, as the host's do. */
enum { SPACE_SHIFT = 56 };

SCALAR(to_generic) { return in->space == GLOBAL ? x[0] : (u32)x[0] | (u64)in->space << SPACE_SHIFT; }
SCALAR(from_generic) { return in->space == GLOBAL ? x[0] : x[0] - ((u64)in->space << SPACE_SHIFT); }

static bool covers(Spans spans, u64 address, u32 size) {
  u64 low = 0, high = spans.count;
  while (low < high) {
    u64 middle = (low + high) / 2;
    if (spans.items[middle].end <= address)
      low = middle + 1;
    else
      high = middle;
  }
  return low < spans.count && spans.items[low].start <= address && size <= spans.items[low].end - address;
}

/* Finds the bytes at the address that `lane` gives in the first operand. `stored` is null for a load. */
static u8 *reach(Warp *warp, const Instruction *in, u32 lane, u32 size, const u8 *stored) {
  const Launch *launch = warp->machine->launch;
  u64 address = warp->registers[in->operands[0]][lane] + in->offset;
  enum Space space = in->space;
  if (space == GENERIC) {
    space = address >> SPACE_SHIFT;
    if (space != SHARED && space != LOCAL) space = GLOBAL;
  }
  if (space != GLOBAL) address = (u32)address;
  if (address & (size - 1)) fail(warp, in, lane, MISALIGNED, address);

  if (space == LOCAL) {
    if (address + size > launch->local_bytes) fail(warp, in, lane, LOCAL_OUTSIDE, address);
    return warp->local + lane * launch->local_bytes + address;
  }
  if (space == SHARED) {
    if (address + size > launch->shared_bytes) fail(warp, in, lane, SHARED_OUTSIDE, address);
  } else if (!stored) {
    if (!covers(launch->readable, address, size)) fail(warp, in, lane, LOAD_OUTSIDE, address);
  } else if (!covers(launch->writable, address, size)) {
    fail(warp, in, lane, covers(launch->readable, address, size) ? READ_ONLY : STORE_OUTSIDE, address);
  }
  u8 *memory = space == SHARED ? warp->machine->shared + address : (u8 *)address;
  if (launch->checks_races) watch(warp, in, lane, space, address, size, memory, stored);
  return memory;
}

/* Each copy has a constant size, so that none becomes a call. */
static u64 read_item(const u8 *memory, u32 width) {
  u16 half;
  u32 word;
  u64 wide;
  switch (width) {
  case 1: return *memory;
  case 2: return memcpy(&half, memory, 2), half;
  case 4: return memcpy(&word, memory, 4), word;
  default: return memcpy(&wide, memory, 8), wide;
  }
}

EXECUTE(load) {
  u32 width = in->result_type.bits / 8;
  FOR_LANES(lane, lanes) {
    const u8 *memory = reach(warp, in, lane, width * in->result_count, NULL);
    for (int i = 0; i < in->result_count; ++i)
      warp->registers[in->results[i]][lane] = as_type(in->result_type, read_item(memory + i * width, width));
  }
}

EXECUTE(store) {
  u32 width = in->result_type.bits / 8, count = in->operand_count - 1;
  FOR_LANES(lane, lanes) {
    u8 bytes[64];
    for (u32 i = 0; i < count; ++i) memcpy(bytes + i * width, &warp->registers[in->operands[1 + i]][lane], 8);
    memcpy(reach(warp, in, lane, width * count, bytes), bytes, width * count);
  }
}

/* Lanes 8m to 8m + 7 give the addresses of the rows of matrix m. Each lane holds two of its 16-bit items. */
typedef u16 Matrix[8][8];

static u16 *item_of(Matrix matrix, u32 lane, u32 half, bool is_transposed) {
  u32 row = lane / 4, column = lane % 4 * 2 + half;
  return is_transposed ? &matrix[column][row] : &matrix[row][column];
}

static void load_each_matrix(Warp *warp, const Instruction *in, bool is_transposed) {
  Matrix matrices[4];
  /* All rows are read first, because a result may overwrite the register of the address. */
  for (u32 lane = 0; lane < 8u * in->result_count; ++lane)
    memcpy(matrices[lane / 8][lane % 8], reach(warp, in, lane, 16, NULL), 16);
  for (int m = 0; m < in->result_count; ++m)
    for (u32 lane = 0; lane < WARP_SIZE; ++lane) {
      u32 low = *item_of(matrices[m], lane, 0, is_transposed);
      u32 high = *item_of(matrices[m], lane, 1, is_transposed);
      warp->registers[in->results[m]][lane] = low | high << 16;
    }
}

static void store_each_matrix(Warp *warp, const Instruction *in, bool is_transposed) {
  for (int m = 0; m < in->operand_count - 1; ++m) {
    Matrix matrix;
    for (u32 lane = 0; lane < WARP_SIZE; ++lane)
      for (u32 half = 0; half < 2; ++half)
        *item_of(matrix, lane, half, is_transposed) = warp->registers[in->operands[1 + m]][lane] >> 16 * half;
    for (u32 row = 0; row < 8; ++row)
      memcpy(reach(warp, in, 8 * m + row, 16, (const u8 *)matrix[row]), matrix[row], 16);
  }
}

EXECUTE(load_matrices) { load_each_matrix(warp, in, false); }
EXECUTE(load_matrices_transposed) { load_each_matrix(warp, in, true); }
EXECUTE(store_matrices) { store_each_matrix(warp, in, false); }
EXECUTE(store_matrices_transposed) { store_each_matrix(warp, in, true); }
