"""Finds the graph breaks after the first.

Dynamo gives up on a whole loop at its first break, and a step is mostly one loop. So the step is traced
again with each statement that broke it taken out. That version is only traced, and only here.
"""

import ast
import linecache
from collections.abc import Callable, Iterator
from types import CodeType

from optim_compile.adapters import dynamo_records
from optim_compile.adapters.dynamo_records import Break

from . import advice
from .findings import Finding, Location
from .locating import frames_in, location_in
from .trial import Trial

_MOST_BREAKS = 10
_JUMPS = (ast.Continue, ast.Return, ast.Raise)


class _Remover(ast.NodeTransformer):
    """What is taken out stays as dead code, so that every name keeps its scope."""

    def __init__(self, lines: set[int]) -> None:
        self._lines = lines

    def _is_on_line(self, node: ast.expr | ast.stmt) -> bool:
        return any(node.lineno <= line <= (node.end_lineno or node.lineno) for line in self._lines)

    def visit(self, node: ast.AST) -> ast.AST:
        node = self.generic_visit(node)
        if isinstance(node, (ast.If, ast.IfExp)) and self._is_on_line(node.test):
            # The test is made constant. It enters the branch, unless that would skip the rest of the loop.
            leaves = isinstance(node, ast.If) and isinstance(node.body[-1], _JUMPS)
            node.test = ast.BoolOp(ast.And() if leaves else ast.Or(), [ast.Constant(not leaves), node.test])
        elif isinstance(node, (ast.Expr, ast.Assert, ast.AugAssign, ast.Assign)) and self._is_on_line(node):
            binds_a_name = any(
                isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store) for n in ast.walk(node)
            )
            if not (isinstance(node, ast.Assign) and binds_a_name):  # Later lines need the name.
                return ast.copy_location(ast.If(ast.Constant(False), [node], []), node)
        return node


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _identity(code: CodeType) -> tuple[object, ...]:
    return code.co_filename, code.co_firstlineno, code.co_name, code.co_freevars


def _without(locations: list[Location]) -> dict[tuple[object, ...], CodeType]:
    variants = {}
    for file in {location.file for location in locations}:
        lines = {location.line for location in locations if location.file == file}
        try:
            tree = ast.parse("".join(linecache.getlines(file)))
            _Remover(lines).visit(tree)
            module = compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)
        except SyntaxError:  # The file has changed since it was imported.
            continue
        variants.update({_identity(code): code for code in _codes_in(module)})
    return variants


def _finding(found: Break) -> Finding:
    location = location_in(found.frames or frames_in(found.message))
    return advice.on_break(found.kind, found.explanation, location)


def breaks_of(
    first: Break, call_step: Callable[..., object], trial_through: Callable[[Callable[..., object]], Trial]
) -> list[Finding]:
    """`trial_through` makes a trial that steps by calling its argument as it would call `call_step`."""
    findings = [_finding(first)]

    def next_break(known: list[Location], args: tuple[object, ...]) -> Break | None:
        variants = _without(known)
        with dynamo_records.substituting(lambda code: variants.get(_identity(code), code)):
            return dynamo_records.first_break(call_step, *args)

    def search_and_step(*args: object) -> object:
        while len(findings) < _MOST_BREAKS:
            known = [finding.location for finding in findings if finding.location]
            found = next_break(known, args)
            if found is None or (finding := _finding(found)).location in (None, *known):
                break
            findings.append(finding)
        return call_step(*args)

    if findings[0].location:
        trial = trial_through(search_and_step)
        if not trial.needs_closure:  # Its closure has run ahead, which an eager step may not bear.
            trial.train(2)  # The first step creates the state, and the second uses it.
    return findings
