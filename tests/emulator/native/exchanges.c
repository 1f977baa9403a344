/* Instructions by which the lanes of a warp exchange values. */
#include "machine.h"
#include <string.h>

enum Shuffle { FROM_INDEX, FROM_BELOW, FROM_ABOVE, BUTTERFLY };

static void shuffle(Warp *warp, const Instruction *in, u32 lanes, enum Shuffle mode) {
  u64 values[WARP_SIZE];
  memcpy(values, warp->registers[in->operands[0]], sizeof values);
  FOR_LANES(lane, lanes) {
    int own = lane, step = warp->registers[in->operands[1]][lane] & 31;
    u32 control = warp->registers[in->operands[2]][lane];
    int segment = control >> 8 & 31, start = own & segment, bound = start | (control & 31 & ~segment);
    int source = mode == FROM_INDEX   ? start | (step & ~segment)
                 : mode == FROM_BELOW ? own - step
                 : mode == FROM_ABOVE ? own + step
                                      : own ^ step;
    bool is_in_range = mode == FROM_BELOW ? source >= bound : source <= bound;
    warp->registers[in->results[0]][lane] = values[is_in_range ? source : own];
    if (in->result_count == 2) warp->registers[in->results[1]][lane] = is_in_range;
  }
}

EXECUTE(shuffle_idx) { shuffle(warp, in, lanes, FROM_INDEX); }
EXECUTE(shuffle_up) { shuffle(warp, in, lanes, FROM_BELOW); }
EXECUTE(shuffle_down) { shuffle(warp, in, lanes, FROM_ABOVE); }
EXECUTE(shuffle_bfly) { shuffle(warp, in, lanes, BUTTERFLY); }

/* The second operand is a mask of the lanes that reduce together. All of those must give the same mask. */
EXECUTE(reduce_lanes) {
  const u64 *values = warp->registers[in->operands[0]], *masks = warp->registers[in->operands[1]];
  while (lanes) {
    u32 first = __builtin_ctz(lanes), mask = masks[first], team = mask & warp->live;
    if (!(team >> first & 1) || team & ~lanes) fail(warp, in, first, DIVERGED, 0);
    u64 x[2] = {as_type(in->result_type, values[first])};
    FOR_LANES(lane, team & (team - 1)) {
      if ((u32)masks[lane] != mask) fail(warp, in, lane, DIVERGED, 0);
      x[1] = as_type(in->result_type, values[lane]);
      x[0] = as_type(in->result_type, in->scalar(in, x));
    }
    FOR_LANES(lane, team) warp->registers[in->results[0]][lane] = x[0];
    lanes &= ~team;
  }
}

/* The scheduler has already gathered the lanes, which is all that `bar.warp.sync` asks. */
EXECUTE(meet) {}
