"""Times steps: real models' parameter shapes, the memory floor, and interleaved medians."""
