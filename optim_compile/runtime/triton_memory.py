"""Where the tables and the scratch memory of a Triton module lie on the card."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from optim_compile.lowerings.ir.table import Shape
from optim_compile.lowerings.triton.layout import block_table, shape_table
from optim_compile.lowerings.triton.printer import Argument, Module

WORD = 8


class Places:
    """Offsets in bytes, within each of three parts that follow one another.

    The *changing* part holds the pointer tables and the hyperparameters, and the *fixed* part what depends on
    the shapes alone. Only the kernels write the *working* part.
    """

    def __init__(
        self, module: Module, tables: Sequence["array[int]"], shapes: Sequence[Sequence[Shape]]
    ) -> None:
        turns = len(shapes) // len(tables)
        starts = list(accumulate((WORD * len(table) for table in tables), initial=0))
        self.changing = {Argument("table", kernel): starts[kernel // turns] for kernel in range(len(shapes))}
        self.changing[Argument("numbers")] = self.table_bytes = starts[-1]
        self.fixed: dict[Argument, int] = {}
        self.working: dict[Argument, int] = {}
        self.counts = defaultdict[Argument, int](int)
        self._contents: dict[bytes, int] = {}
        self._fixed_size = self.working_size = 0
        self._reserve(Argument("totals"), turns)  # The last word says whether the step was skipped.
        for kernel, (memory, own) in enumerate(zip(module.kernels, shapes)):
            content, scratch = shape_table(own, memory.columns)
            self.fixed[Argument("shapes", kernel)] = self._place(content)
            self.counts[Argument("rows", kernel)] = len(own)
            self._reserve(Argument("slots", kernel), memory.slots * len(own))
            self._reserve(Argument("scratch", kernel), scratch)
        for total in range(turns - 1):
            self._reserve(Argument("terms", total), 0)
            for kernel in range(total, len(shapes), turns):
                grid = module.kernels[kernel].terms
                count = grid.programs(shapes[kernel]) if grid else 0
                self._reserve(Argument("own_terms", kernel), count)
                self.counts[Argument("term_count", total)] += count
        # For each launch: where the programs of each task end, and where its table of blocks lies.
        self.ends = [
            list(accumulate(grid.programs(shapes[kernel]) for kernel, grid in launch.grids))
            for launch in module.launches
        ]
        self.blocks = [
            [
                self._place(block_table(grid.blocks, shapes[kernel])) if grid.blocks else 0
                for kernel, grid in grids
            ]
            for grids in (launch.grids for launch in module.launches)
        ]
        self.fixed_bytes = b"".join(self._contents)

    def _reserve(self, argument: Argument, words: int) -> None:
        self.working[argument] = self.working_size
        self.working_size += WORD * words

    def _place(self, content: bytes) -> int:
        """Equal tables are kept once."""
        content += bytes(-len(content) % WORD)
        if content not in self._contents:
            self._contents[content] = self._fixed_size
            self._fixed_size += len(content)
        return self._contents[content]

    def arguments(self, module: Module, number: int, changing: int, scalar_count: int) -> list[int]:
        """Those of one launch. `changing` is the address of the first part, which the others follow."""
        addresses = changing + self.table_bytes + WORD * scalar_count
        fixed = addresses + WORD * scalar_count
        working = fixed + len(self.fixed_bytes)

        def value(argument: Argument) -> int:
            if argument.role == "end":
                return self.ends[number][argument.owner]
            if argument.role == "blocks":
                return fixed + self.blocks[number][argument.owner]
            if argument.role == "addresses":
                return addresses
            for start, offsets in ((changing, self.changing), (fixed, self.fixed), (working, self.working)):
                if argument in offsets:
                    return start + offsets[argument]
            return self.counts[argument]

        return list(map(value, module.launches[number].arguments))
