"""A kernel: its translation from PTX, a run of it on the machine, and the wording of a fault."""

import ctypes
import graphlib
from array import array

from . import layout
from .assembling import Assembler
from .building import machine
from .errors import GpuFault, UnsupportedPtx
from .instructions import translate_statement
from .instructions.control import ENTRY
from .parsing import Label, Statement, Variable, parse


class Kernel:
    """The one `.entry` of a PTX module. Making it raises `UnsupportedPtx` if anything in it is unknown."""

    def __init__(self, ptx):
        variables, functions = parse(ptx)
        entries = [function for function in functions if function.is_kernel]
        if len(entries) != 1:
            raise UnsupportedPtx(f"The module has {len(entries)} kernels, and it must have one.")
        (entry,) = entries
        callees = [function for function in functions if not function.is_kernel]

        assembler = Assembler()
        for variable in variables:
            assembler.declare(variable)
        for function in [entry, *callees]:  # The kernel's parameters come first in local memory.
            assembler.functions[function.name] = [
                [assembler.declare(variable) for variable in group]
                for group in (function.results, function.parameters)
            ]
        for function in [*callees, entry]:  # Lanes in a callee count as behind, so the others wait for them.
            _translate(assembler, function)
        _refuse_recursion(assembler.calls)

        code, constants, register_count = assembler.link()
        self.name = entry.name
        self._parameters = assembler.functions[entry.name][1]
        self._texts = assembler.texts
        self._tables, self._table_regions = assembler.tables, assembler.table_regions
        self._fields = {
            "code": code,
            "constants": array("Q", constants).tobytes(),
            "entry": assembler.labels[assembler.label(ENTRY, entry.name)],
            "constant_count": len(constants),
            "register_count": register_count,
            "local_bytes": assembler.local_bytes,
            "global_grain": assembler.grains[layout.GLOBAL],
            "shared_grain": assembler.grains[layout.SHARED],
        }

    def read_arguments(self, address):
        """Copies the values out of the array of pointers that `cuLaunchKernelEx` is given."""
        pointers = (ctypes.c_void_p * len(self._parameters)).from_address(address)
        arguments = b""
        for pointer, place in zip(pointers, self._parameters):
            arguments = arguments.ljust(place.address, b"\0") + ctypes.string_at(pointer, place.size)
        return arguments

    def run(self, regions, arguments, **settings):
        """Runs one launch to its end or its first fault. `settings` are fields of `layout.Launch`."""
        regions = [*regions, *self._table_regions]
        launch = layout.Launch(
            arguments=arguments,
            argument_bytes=len(arguments),
            readable=_union((start, end) for start, end, _ in regions),
            writable=_union((start, end) for start, end, is_writable in regions if is_writable),
            **self._fields,
            **settings,
        )
        machine().run_launch(ctypes.byref(launch))
        if launch.fault.kind:
            raise self._describe(launch)

    def _describe(self, launch):
        def culprit(access):
            x, y, z = launch.grid
            index = access.program
            program = index if y == z == 1 else (index % x, index // x % y, index // (x * y))
            return f"program {program}, thread {access.thread}, at `{self._texts[access.instruction]}`"

        fault = launch.fault
        kind = layout.FAULT_KINDS[fault.kind]
        details = f"in kernel {self.name}, {culprit(fault)}."
        if kind == "runaway loop":
            details += f" The program's warps have run {launch.instruction_limit} instructions."
        elif kind not in ("diverged warp", "trap", "host out of memory"):
            details += f" The address is {fault.address:#x}."
        if fault.rival.phase:
            details += f" The other access is by {culprit(fault.rival)}."
        return GpuFault(kind, details)


def _translate(assembler, function):
    results, parameters = assembler.functions[function.name]
    names = [variable.name for variable in function.results + function.parameters]
    assembler.function = function
    assembler.scope = assembler.scope.new_child(dict(zip(names, results + parameters)))
    assembler.mark(assembler.label(ENTRY))
    # The last statement keeps a lane from running off the end of the code.
    for item in [*function.body, Statement("ret"), "}"]:
        if isinstance(item, Statement):
            translate_statement(assembler, item)
        elif isinstance(item, Variable):
            assembler.declare(item)
        elif isinstance(item, Label):
            assembler.mark(assembler.label(item.name))
        else:
            assembler.scope = assembler.scope.new_child() if item == "{" else assembler.scope.parents


def _refuse_recursion(calls):
    order = graphlib.TopologicalSorter()
    for caller, callee in calls:
        order.add(caller, callee)
    try:
        order.prepare()
    except graphlib.CycleError:
        raise UnsupportedPtx("Recursion is not supported.") from None


def _union(ranges):
    bounds = []
    for start, end in sorted(ranges):
        if start >= end:
            continue
        if bounds and start <= bounds[-1]:
            bounds[-1] = max(bounds[-1], end)
        else:
            bounds += [start, end]
    return layout.Spans(array("Q", bounds).tobytes(), len(bounds) // 2)
