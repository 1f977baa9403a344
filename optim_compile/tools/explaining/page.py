"""Draws reports as HTML that loads nothing. Jinja escapes every value."""

import linecache
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter
from textwrap import dedent

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from rich.filesize import decimal

from ..harness.findings import Location
from .diagnosis import Diagnosis
from .sections import sections_of, summary_of

_LINES_AROUND = 4


def _highlighted(text: str, language: str = "python") -> Markup:
    lexer = get_lexer_by_name(language, stripnl=False)
    return Markup(highlight(text, lexer, HtmlFormatter(nowrap=True)).removesuffix("\n"))


def _excerpt(location: Location) -> list[tuple[int, Markup]]:
    first = max(location.line - _LINES_AROUND, 1)
    lines = linecache.getlines(location.file)[first - 1 : location.line + _LINES_AROUND]
    if len(lines) <= location.line - first:  # The file is gone, or has become shorter.
        first, lines = location.line, [location.text]
    return list(enumerate(map(_highlighted, dedent("".join(lines)).split("\n")[: len(lines)]), first))


def _with_code_spans(text: str) -> Markup:
    parts = text.split("`")
    return Markup("").join(Markup("<code>{}</code>").format(p) if at % 2 else p for at, p in enumerate(parts))


@cache
def _environment() -> Environment:
    loader = PackageLoader("optim_compile.tools.explaining", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(
        sections=sections_of,
        summary=summary_of,
        highlighted=_highlighted,
        excerpt=_excerpt,
        prose=_with_code_spans,
        size=decimal,
        kind=lambda block: type(block).__name__,
        by_stage=lambda loops: [list(members) for _, members in groupby(loops, attrgetter("stage"))],
    )
    return environment


def fragment_of(reports: Sequence[Diagnosis]) -> str:
    """Its styles touch nothing around it."""
    return _environment().get_template("page.html").render(reports=reports, is_page=False)


def page_of(reports: Sequence[Diagnosis]) -> str:
    return _environment().get_template("page.html").render(reports=reports, is_page=True)
