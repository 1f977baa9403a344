"""The shapes of real models' parameters, in the models' own order."""

from collections.abc import Callable, Iterator

Shapes = Iterator[tuple[int, ...]]


def _linear(inputs: int, outputs: int) -> Shapes:
    yield from ((outputs, inputs), (outputs,))


def _normalised_convolution(inputs: int, outputs: int, size: int) -> Shapes:
    yield from ((outputs, inputs, size, size), (outputs,), (outputs,))


def _rl_policy() -> Shapes:
    """An actor and a critic, each a 17-64-64 MLP, and the actor's log standard deviation."""
    for outputs in (6, 1):
        yield from (*_linear(17, 64), *_linear(64, 64), *_linear(64, outputs))
    yield (6,)


def _mobilenet_v3_small() -> Shapes:
    yield from _normalised_convolution(3, 16, 3)
    inputs = 16
    early = [(3, 16, 8, 16), (3, 72, 0, 24), (3, 88, 0, 24), (5, 96, 24, 40), *[(5, 240, 64, 40)] * 2]
    late = [(5, 120, 32, 48), (5, 144, 40, 48), (5, 288, 72, 96), *[(5, 576, 144, 96)] * 2]
    for size, expanded, squeezed, outputs in early + late:
        if expanded != inputs:
            yield from _normalised_convolution(inputs, expanded, 1)
        yield from _normalised_convolution(1, expanded, size)
        if squeezed:
            yield from ((squeezed, expanded, 1, 1), (squeezed,), (expanded, squeezed, 1, 1), (expanded,))
        yield from _normalised_convolution(expanded, outputs, 1)
        inputs = outputs
    yield from (*_normalised_convolution(96, 576, 1), *_linear(576, 1024), *_linear(1024, 1000))


def _resnet50() -> Shapes:
    yield from _normalised_convolution(3, 64, 7)
    inputs = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers = [(inputs, width, 1), (width, width, 3), (width, 4 * width, 1), (inputs, 4 * width, 1)]
            for layer in layers if block == 0 else layers[:3]:
                yield from _normalised_convolution(*layer)
            inputs = 4 * width
    yield from _linear(2048, 1000)


def _gpt2() -> Shapes:
    norm = ((768,), (768,))
    yield from ((50257, 768), (1024, 768))
    for _ in range(12):
        yield from (*norm, (768, 2304), (2304,), (768, 768), (768,))
        yield from (*norm, (768, 3072), (3072,), (3072, 768), (768,))
    yield from norm


def _lora() -> Shapes:
    """Rank 8 on the seven projections of each layer of an 8B Llama."""
    attention = [(4096, outputs) for outputs in (4096, 1024, 1024, 4096)]
    for inputs, outputs in [*attention, (4096, 14336), (4096, 14336), (14336, 4096)] * 32:
        yield from ((8, inputs), (outputs, 8))


def _matrices() -> Shapes:
    """Those of a six-layer transformer of width 256."""
    yield from [*[(256, 256)] * 4, (1024, 256), (256, 1024)] * 6


def _many() -> Shapes:
    """5,000 small tensors, where the host's work is all that counts."""
    yield from [(16, 24), (16,)] * 2500


def _tiny() -> Shapes:
    yield from [(16,)] * 2000


def _experts() -> Shapes:
    yield from [(64, 64)] * 320


def _gaussians() -> Shapes:
    """The positions, scales, rotations, opacities, colours and spherical harmonics of 1,000 points."""
    yield from ((1000, width) for width in (3, 3, 4, 1, 3, 45))


SETS: dict[str, Callable[[], Shapes]] = {
    "rl": _rl_policy,
    "mobilenet": _mobilenet_v3_small,
    "lora": _lora,
    "resnet50": _resnet50,
    "gpt2": _gpt2,
    "matrices": _matrices,
    "many": _many,
    "tiny": _tiny,
}
# These are the shapes that each changing workload starts from.
CHANGING_SETS: dict[str, Callable[[], Shapes]] = {
    "experts-start": _experts,
    "experts": _experts,
    "splatting": _gaussians,
    "unfreezing": _mobilenet_v3_small,
    "sweep": _rl_policy,
}
# Each table with a sparse gradient has its rows, its width, and the lookups in a step.
EMBEDDINGS = {
    "sparse-small": (1000, 16, 64),
    "sparse-gpt2": (50257, 768, 8192),
    "sparse-recommender": (2_000_000, 64, 16384),
}


def shapes_of(name: str) -> list[tuple[int, ...]]:
    return list((SETS | CHANGING_SETS)[name]())
