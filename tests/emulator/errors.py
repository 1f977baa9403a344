"""What the emulator raises."""


class GpuFault(RuntimeError):
    """A launch did something that is an error on a card, whether or not a card would report it."""

    def __init__(self, kind, details):
        super().__init__(kind, details)
        self.kind = kind

    def __str__(self):
        return " ".join(self.args)


class UnsupportedPtx(NotImplementedError):
    """The PTX holds something that the emulator does not know, and it will not guess."""
