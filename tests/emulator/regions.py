"""The memory that tensors give a launch."""


def memory_of(*writable, read_only=()):
    """The `memory` of an `EmulatedGpu` whose launches may touch these tensors, which it keeps alive."""
    tensors = [(tensor, True) for tensor in writable] + [(tensor, False) for tensor in read_only]
    return lambda: [(*_span(tensor), is_writable) for tensor, is_writable in tensors if tensor.numel()]


def _span(tensor):
    """From its first element to its last. The gaps of a strided view count as part of it."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
