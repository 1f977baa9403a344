"""Prints one loop of a stage, over a range of one tensor's points."""

import torch

from ..ir import rounding, table
from ..ir.program import Domain, Kind
from ..ir.stages import Loop
from .operands import Operands, blocks_of, box_of, braced, operator_of, remainders_of, size_of
from .ops import TYPES, assignments

_TILE_BYTES = 256  # of each operand between prefetches; smaller and larger both measured slower
_SPARSE_TILE_BYTES = 4096  # a whole row of most embeddings, so that its repeats are found once
_CODED_TILE = 256  # points, which must be whole blocks of codes
_SPREADS = {Domain.MATRIX: "spread_matrices", Domain.ROW: "spread_rows", Domain.COLUMN: "spread_columns"}


class LoopPrinter:
    """A loop goes tile by tile. A tile has `n` points from `begin`, and lies at `at` in memory."""

    def __init__(self, places: Operands, loop: Loop) -> None:
        self.places, self.loop, self.program, self.names = places, loop, places.program, places.names
        inputs = self.program.inputs
        self.operands = {position: self.program.identifier(position) for position in loop.operands}
        self.entries = [position for position in self.operands if inputs[position].kind is Kind.ENTRIES]
        self.dense = [position for position in self.operands if position not in self.entries]
        self.spread = [value for value in loop.borrowed if value.domain is not loop.domain]
        self.folded = [value for value in loop.reductions if value.domain is not Domain.TENSOR]
        self.has_axes = bool(self.spread or self.folded)
        is_interleaved = self.program.is_channels_last and self.has_axes and loop.domain is Domain.ELEMENT
        self.interleaved = self.dense if is_interleaved else []
        self.float16 = [p for p in self.dense if inputs[p].dtype == torch.float16 and not is_interleaved]
        self.coded = [position for position in self.dense if position in self.program.scales]
        # For the position of a weight that is joined in a tile, that of its remainder.
        self.joined = remainders_of(self.program, self.dense) if self.coded else {}
        only_read = (p for p in loop.reads if p not in loop.stores and p not in self.joined)
        self.widened = [p for p in only_read if inputs[p].dtype == torch.bfloat16] if self.joined else []
        widest = max((inputs[position].dtype.itemsize for position in self.operands), default=4)
        tile_bytes = _SPARSE_TILE_BYTES if self.program.is_sparse else _TILE_BYTES
        if self.coded:
            tile_bytes = _CODED_TILE * widest
        self.tile = "WIDE_TILE" if self.has_axes else str(tile_bytes // widest)

    def element(self, position: int) -> str:
        if position in self.joined.values():
            return "short()"  # The weight's tile includes it.
        is_tiled = position in (
            *self.float16,
            *self.coded,
            *self.joined,
            *self.widened,
            *self.entries,
            *self.interleaved,
        )
        return f"{self.operands[position]}_tile[i]" if is_tiled else f"{self.operands[position]}_at[at + i]"

    def body(self) -> list[str]:
        loop, names = self.loop, self.names
        lines = [f"const {TYPES[v.dtype]} {names[v]} = {names[v]}_here[i];" for v in loop.borrowed]
        lines += [f"const auto {names[v]} = {self.element(p)};" for v, p in loop.reloaded.items()]
        lines += assignments(self.program, loop.values, lambda v: f"widen({self.element(int(v.literal))})")
        for position, value in loop.stores.items():
            if position in self.joined:
                lines.append(f"{self.element(position)} = with_plain_nan({names[value.args[0]]});")
            if position in (*self.joined, *self.joined.values()):
                continue
            is_bfloat16 = self.program.inputs[position].dtype == torch.bfloat16
            is_exact = is_bfloat16 and value.op in rounding.EXACT_IN_BFLOAT16
            lines.append(f"narrow{'_exactly' * is_exact}({self.element(position)}, {names[value]});")
        lines += [f"{names[v]}_area[begin + i] = {names[v]};" for v in loop.kept]
        lines += [f"{names[v]}_lanes.add(i, {names[v.args[0]]});" for v in loop.totals]
        return lines + [f"{names[v]}_tile[i] = {names[v.args[0]]};" for v in self.folded]

    def next_tile(self) -> list[str]:
        if self.program.is_sparse:
            return self.next_sparse_tile()
        lines = [f"n = least(end - begin, {self.tile});"]
        if self.has_axes:
            lines = [
                f"const Tile tile({', '.join(box_of(self.loop.domain)[1:])}, begin, end);",
                "n = tile.n;",
            ]
        prefetches = [f"prefetch<{self.tile}>({name}_at + at);" for name in self.operands.values()]
        # What lies after a tensor that is smaller than a tile is seldom needed next.
        return [*lines, "const i64 at = begin;", *braced(f"if (end >= {self.tile})", prefetches)]

    def next_sparse_tile(self) -> list[str]:
        entries, _, width = box_of(Domain.ELEMENT)
        column = table.index_column(self.program)
        lines = [
            f"const i64 *indices = (i64*)row.word({column}), *order = (i64*)row.word({column + 1});",
            f"const i64 entries = {entries}, width = {width}, entry = begin / width, column = begin % width;",
            "const i64 index = indices[entry], at = index * width + column;",
            "const i64 ahead = least(entry + 4, entries - 1);",
            f"n = least(least(end - begin, width - column), {self.tile});",
            f"if (index < 0 || index >= row.shape({table.INDEX_LIMIT})) continue;",
            "if (entry && indices[entry - 1] == index) continue;",
        ]
        for position, name in self.operands.items():
            ahead = "order[ahead]" if position in self.entries else "indices[ahead]"
            lines.append(f"prefetch_row({name}_at + {ahead} * width + column, n);")
        for position in self.entries:
            name, wide = self.operands[position], TYPES[self.program.inputs[position].compute_dtype]
            lines.append(f"alignas(64) {wide} {name}_tile[{self.tile}];")
            lines.append(
                f"gather_entry({name}_tile, {name}_at + column, indices, order, entry, entries, width, n);"
            )
        return lines

    def through_channels(self, positions: list[int], statement: str) -> list[str]:
        moves = " ".join(statement.format(self.operands[position]) for position in positions)
        return [f"interleaved(tile, row.shape({table.CHANNELS}), [&](i64 i, i64 at) {{ {moves} }});"] * bool(
            moves
        )

    def on_codes(self, function: str, position: int) -> str:
        name, scales = self.operands[position], self.program.identifier(self.program.scales[position])
        return f"{function}({name}_tile, {name}_at + at, {scales}_at + at / CODE_BLOCK, n);"

    def on_halves(self, function: str, position: int) -> str:
        name, rest = self.operands[position], self.operands[self.joined[position]]
        return f"{function}_tile({name}_tile, {name}_at + at, {rest}_at + at, n);"

    def unpacking(self) -> list[str]:
        tiled, reads = (*self.coded, *self.joined, *self.widened), self.loop.reads
        return [
            *(f"alignas(64) float {self.operands[position]}_tile[{self.tile}];" for position in tiled),
            *(self.on_codes("decode", position) for position in self.coded if position in reads),
            *(self.on_halves("join", position) for position in self.joined if position in reads),
            *("widen_tile({0}_tile, {0}_at + at, n);".format(self.operands[p]) for p in self.widened),
        ]

    def packing(self) -> list[str]:
        stores = self.loop.stores
        return [
            *(self.on_codes("encode", position) for position in self.coded if position in stores),
            *(self.on_halves("split", position) for position in self.joined if position in stores),
        ]

    def before_body(self) -> list[str]:
        stored = {position: TYPES[self.program.inputs[position].dtype] for position in self.interleaved}
        lines = [f"alignas(64) {ctype} {self.operands[p]}_tile[WIDE_TILE];" for p, ctype in stored.items()]
        lines += self.through_channels(
            [p for p in stored if p in self.loop.reads], "{0}_tile[i] = {0}_at[at];"
        )
        for name in (self.operands[position] for position in self.float16):
            lines += (
                f"alignas(64) float {name}_tile[{self.tile}];",
                f"widen_tile({name}_tile, {name}_at + at, n);",
            )
        lines += self.unpacking()
        for value in self.loop.borrowed:
            name = self.names[value]
            if value in self.spread:
                here = f"{_SPREADS[value.domain]}({name}_tile, {name}_area, tile)"
            else:
                here = f"{name}_area + begin"
            lines.append(f"const auto* const {name}_here = {here};")
        return lines

    def after_body(self) -> list[str]:
        stored = (self.operands[position] for position in self.float16 if position in self.loop.stores)
        lines = [f"narrow_tile({name}_at + at, {name}_tile, n);" for name in stored]
        lines += self.packing()
        written = [position for position in self.interleaved if position in self.loop.stores]
        lines += self.through_channels(written, "{0}_at[at] = {0}_tile[i];")
        for value in self.folded:
            name, operator = self.names[value], operator_of(value)
            if value.domain is Domain.COLUMN:
                band = f"{self.places.area('bands', value)} + block * tile.width"
                lines.append(
                    f"fold_columns<{operator}>({name}_area, {band}, {name}_tile, tile, block_begin);"
                )
            else:
                lines.append(f"fold_rows<{operator}>({name}_area, {name}_tile, tile, {name}_carry);")
        return lines

    def over_blocks(self, tiles: list[str]) -> list[str]:
        """A block belongs to the share in which it begins."""
        names, totals = self.names, self.loop.totals
        block = [
            "const i64 block_begin = blocks.begin(block), end = least(blocks.begin(block + 1), size);",
            "i64 begin = block_begin;",
            *(f"Lanes<{operator_of(v)}, {self.tile}> {names[v]}_lanes;" for v in totals),
            *(f"double {names[v]}_carry = 0;" for v in self.folded if v.domain is not Domain.COLUMN),
            *tiles,
            *(f"{self.places.area('blocks', v)}[block] = {names[v]}_lanes.total();" for v in totals),
        ]
        header = (
            "for (i64 block = blocks.first_from(from), stop = blocks.first_from(to); block < stop; ++block)"
        )
        return [
            blocks_of(self.loop.domain),
            f"const i64 size = {size_of(self.loop.domain)};",
            *braced(header, block),
        ]

    def function(self) -> list[str]:
        loop, places, names = self.loop, self.places, self.names
        before, after = [], []
        if any(value.op in ("noise", "even_noise") for value in loop.values):
            before, after = ["unsigned place = at;"], ["++place;"]  # Narrowing `at + i` costs many shuffles.
        points = [*before, "VECTORISE", *braced("for (i64 i = 0; i < n; ++i)", self.body() + after)]
        tile = [*self.next_tile(), *self.before_body(), *points, *self.after_body()]
        tiles = braced("for (i64 n; begin < end; begin += n)", tile)
        rounds_to_bfloat16 = any(value.op == "round_to_bfloat16" for value in self.program.live)
        hoisted = "with_plain_nan({})" if rounds_to_bfloat16 else "{}"
        in_scratch = (*loop.borrowed, *loop.kept, *self.folded)
        lines = [
            *places.pointers([*loop.operands, *map(self.program.scales.__getitem__, self.coded)]),
            *(f"auto* const {names[v]}_area = {places.area('points', v)};" for v in in_scratch),
            *(
                f"alignas(64) {TYPES[table.scratch_dtype(v)]} {names[v]}_tile[WIDE_TILE + CHUNK] = {{}};"
                for v in (*self.spread, *self.folded)
            ),
            *(f"const {TYPES[v.dtype]} {names[v]} = {hoisted.format(places.slot(v))};" for v in loop.hoisted),
            *assignments(self.program, loop.constants, places.slot),
        ]
        if loop.reductions or self.has_axes:
            return braced(
                f"static void {loop.name}(const Row& row, i64 from, i64 to)", lines + self.over_blocks(tiles)
            )
        if self.coded:  # A block of codes belongs to the share in which it begins.
            lines.append("begin = whole_blocks(begin), end = least(whole_blocks(end), row.word(NUMEL));")
        return braced(f"static void {loop.name}(const Row& row, i64 begin, i64 end)", lines + tiles)
