"""Draws a report with rich. Every string goes in as `Text`, so that none is read as markup."""

from rich import box
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.padding import Padding
from rich.syntax import Syntax
from rich.table import Table as RichTable
from rich.text import Text

from .diagnosis import Diagnosis
from .sections import Code, Note, Stages, Table, sections_of, summary_of

_WIDTH = 110


def _text(content: str, style: str = "") -> Text:
    """A terminal would obey an escape character in a name."""
    return Text(
        "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in content), style, overflow="fold"
    )


def _labelled(rows: list[tuple[str, Text]]) -> RenderableType:
    grid = RichTable.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    for label, content in rows:
        grid.add_row(label, content)
    return Padding(grid, (0, 0, 0, 2), expand=False)


def _note(note: Note) -> RenderableType:
    rows = []
    if note.location:
        rows += [("At", _text(str(note.location))), ("", _text(note.location.text, "cyan"))]
    parts = (("Cause", note.cause, ""), ("Rewrite", note.rewrite, "green"), ("Detail", note.detail, "dim"))
    rows += [(label, _text(content, style)) for label, content, style in parts if content]
    return Group(_text(note.title, "red"), _labelled(rows))


def _table(table: Table) -> RenderableType:
    drawn = RichTable(*table.header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in table.rows:
        drawn.add_row(*map(_text, row))
    return drawn


def _stages(stages: Stages) -> RenderableType:
    rows = [("For", _text(stages.parameters))]
    for loop in stages.kernel.loops:
        actions = (("reads", loop.reads), ("writes", loop.writes), ("reduces", loop.reduces))
        described = "; ".join(f"{verb} {', '.join(names)}" for verb, names in actions if names)
        rows.append(
            (f"Stage {loop.stage + 1}", _text(f"each {loop.over}, {decimal(loop.bytes)}: {described}"))
        )
    return Group(_text(stages.title, "green"), _labelled(rows))


def _block(block: Note | Table | Stages | Code | str) -> RenderableType:
    if isinstance(block, Code):
        code = Syntax(block.text, block.language, theme="ansi_dark", word_wrap=True)
        return Group(_text(f"\n{block.title}", "underline"), code)
    if isinstance(block, Note):
        return _note(block)
    if isinstance(block, Table):
        return _table(block)
    return _stages(block) if isinstance(block, Stages) else _text(block, "dim")


def renderable_of(report: Diagnosis) -> RenderableType:
    verdict = _text(report.verdict, "bold red" if report.faults else "bold green")
    # The verdict stays on one line, so that grep finds it and its path can be clicked.
    verdict.no_wrap, verdict.overflow = True, "ignore"
    parts: list[RenderableType] = [verdict, _text(summary_of(report), "dim")]
    for heading, blocks in sections_of(report):
        parts.append(_text(f"\n{heading}", "bold"))
        parts += [Padding(_block(block), (0, 0, 0, 2), expand=False) for block in blocks]
    return Group(*parts)


def text_of(report: Diagnosis) -> str:
    console = Console(width=_WIDTH, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(report, crop=False)
    return "\n".join(map(str.rstrip, captured.get().splitlines()))
