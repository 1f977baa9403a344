/* Shadow memory. It remembers who touched each address, so a race shows whichever side runs first.

One earlier load and one earlier store are witnesses enough. Programs run one after another, and so do the
warps of a phase: if any earlier access is a rival of the present one, then the first of them is.

A cell stands for as many bytes as the kernel's narrowest store. That loses nothing, because accesses are
aligned and so every store covers its cells whole. */
#include "machine.h"
#include <stdlib.h>
#include <string.h>

enum { CELLS_PER_PAGE = 256 };

typedef struct {
  Access load, store;
  u32 storers; /* These warps stored the present value in the phase of `store`. */
} Cell;

typedef struct ShadowPage {
  struct ShadowPage *next;
  u64 number;
  Cell cells[CELLS_PER_PAGE];
} ShadowPage;

static Cell *find_cell(Shadow *shadow, u64 index) {
  u64 number = index / CELLS_PER_PAGE;
  ShadowPage **bucket = &shadow->buckets[number % SHADOW_BUCKETS], *page = *bucket;
  while (page && page->number != number) page = page->next;
  if (!page) {
    if (!(page = calloc(1, sizeof *page))) return NULL;
    page->number = number;
    page->next = *bucket;
    *bucket = page;
  }
  return &page->cells[index % CELLS_PER_PAGE];
}

void forget(Shadow *shadow) {
  for (int bucket = 0; bucket < SHADOW_BUCKETS; ++bucket)
    for (ShadowPage *page = shadow->buckets[bucket], *next; page; page = next) {
      next = page->next;
      free(page);
    }
}

static enum FaultKind race_between(Access earlier, Access now, enum Space space) {
  if (space == GLOBAL && earlier.phase && earlier.program != now.program) return PROGRAM_RACE;
  if (earlier.phase == now.phase && earlier.thread / WARP_SIZE != now.thread / WARP_SIZE) return WARP_RACE;
  return NO_FAULT;
}

void watch(Warp *warp, const Instruction *in, u32 lane, enum Space space, u64 address, u32 size,
           const u8 *present, const u8 *stored) {
  Machine *machine = warp->machine;
  Launch *launch = machine->launch;
  Shadow *shadow = space == GLOBAL ? &machine->global_shadow : &machine->shared_shadow;
  u32 grain = space == GLOBAL ? launch->global_grain : launch->shared_grain, this_warp = 1u << warp->index;
  Access now = {machine->phase, machine->program, warp->index * WARP_SIZE + lane, in - launch->code};

  /* The access is aligned, so its cells lie in one page. */
  Cell *cell = find_cell(shadow, address >> __builtin_ctz(grain));
  if (!cell) fail(warp, in, lane, HOST_MEMORY, address);
  for (u32 at = 0; at < size; at += grain, ++cell) {
    bool is_fresh = cell->store.phase == now.phase;
    if (!stored && is_fresh && cell->storers & this_warp) continue; /* The warp reads what it stored. */

    Access rival = cell->store;
    enum FaultKind race = race_between(rival, now, space);
    /* Where warps hold copies of a tile, Triton lets each of them store it. The order cannot matter. */
    if (race == WARP_RACE && stored && !memcmp(present + at, stored + at, grain)) race = NO_FAULT;
    if (!race && stored) race = race_between(rival = cell->load, now, space);
    if (race) {
      launch->fault.rival = rival;
      fail(warp, in, lane, race, address + at);
    }

    if (!stored) {
      if (!race_between(cell->load, now, space)) cell->load = now;
    } else if (is_fresh) {
      cell->storers |= this_warp;
    } else {
      cell->store = now;
      cell->storers = this_warp;
    }
  }
}
