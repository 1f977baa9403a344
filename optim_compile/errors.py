"""What users see when a step cannot run as a kernel."""


class FallbackWarning(UserWarning):
    """Something that was meant to be compiled takes a slower way. The result is the same."""


class FallbackError(RuntimeError):
    """Under `strict=True`, a step that would have run eagerly. Nothing was changed."""


class KernelUnavailable(Exception):
    """A kernel cannot be built or loaded here. The message says why."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}".removesuffix(": ")
