"""What `explain` returns. The libraries that draw it are imported when it is first shown."""

from typing import TYPE_CHECKING

from .diagnosis import Diagnosis

if TYPE_CHECKING:
    from rich.console import RenderableType


class Report(Diagnosis):
    """A diagnosis that can show itself in a terminal, in a notebook and as a page."""

    def to_html(self) -> str:
        """One self-contained page."""
        from .page import page_of

        return page_of([self])

    def _repr_html_(self) -> str:
        from .page import fragment_of

        return fragment_of([self])

    def __rich__(self) -> "RenderableType":
        from .terminal import renderable_of

        return renderable_of(self)

    def __repr__(self) -> str:
        from .terminal import text_of

        return text_of(self)
