"""Draws a report with rich. Every string goes in as `Text`, so that none is read as markup."""

import re
import textwrap
from collections.abc import Iterator

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.filesize import decimal
from rich.padding import Padding
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table as RichTable
from rich.text import Text

from .diagnosis import Diagnosis
from .sections import Code, Note, Stages, Table, sections_of, summary_of

_WIDTH = 110
_INDENT = "  "
_PATH = re.compile(r"[/\\]\w|\w:\d")


def _text(content: str, style: str = "") -> Text:
    """A terminal would obey an escape character in a name."""
    return Text(
        "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in content), style, overflow="fold"
    )


class _Prose:
    """Wraps between words. Text with a path stays on one line, for grep to find and a user to click."""

    def __init__(self, text: Text, label: str = "", wraps: bool = True) -> None:
        self._text, self._label, self._wraps = text, label, wraps and not _PATH.search(text.plain)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        label, lines = self._label, [self._text.plain]
        if self._wraps:
            width = max(min(options.max_width, _WIDTH) - len(label), 1)
            lines = textwrap.wrap(lines[0], width, break_long_words=False, break_on_hyphens=False)
        for line in lines:
            yield Segment(label, console.get_style("dim"))
            yield Segment(line, console.get_style(self._text.style or "none"))
            yield Segment.line()
            label = " " * len(label)


def _labelled(title: Text, rows: list[tuple[str, Text]]) -> RenderableType:
    width = max(len(label) for label, _ in rows)
    labelled = (_Prose(content, f"{2 * _INDENT}{label:{width}}  ") for label, content in rows)
    return Group(_Prose(title, _INDENT), *labelled)


def _indented(block: RenderableType) -> RenderableType:
    return Padding(block, (0, 0, 0, len(_INDENT)), expand=False)


def _note(note: Note) -> RenderableType:
    rows = []
    if note.location:
        rows += [("At", _text(str(note.location))), ("", _text(note.location.text, "cyan"))]
    parts = (("Cause", note.cause, ""), ("Rewrite", note.rewrite, "green"), ("Detail", note.detail, "dim"))
    rows += [(label, _text(content, style)) for label, content, style in parts if content]
    return _labelled(_text(note.title, "red" if note.is_fault else "yellow"), rows)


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
    return _labelled(_text(stages.title, "green"), rows)


def _block(block: Note | Table | Stages | Code | str) -> RenderableType:
    if isinstance(block, Code):
        code = Syntax(block.text, block.language, theme="ansi_dark", word_wrap=True)
        return _indented(Group(_text(f"\n{block.title}", "underline"), code))
    if isinstance(block, Note):
        return _note(block)
    if isinstance(block, Table):
        return _indented(_table(block))
    return _stages(block) if isinstance(block, Stages) else _Prose(_text(block, "dim"), _INDENT)


def renderable_of(report: Diagnosis) -> RenderableType:
    verdict = _text(report.verdict, "bold red" if report.faults else "bold green")
    parts: list[RenderableType] = [_Prose(verdict, wraps=False), _Prose(_text(summary_of(report), "dim"))]
    for heading, blocks in sections_of(report):
        parts.append(_text(f"\n{heading}", "bold"))
        parts += map(_block, blocks)
    return Group(*parts)


def text_of(report: Diagnosis) -> str:
    console = Console(width=_WIDTH, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(report, crop=False)
    return "\n".join(map(str.rstrip, captured.get().splitlines()))
