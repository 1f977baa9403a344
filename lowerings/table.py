"""The layout of the table that the host fills and a kernel reads.

It is column-major int64 with a row for each parameter. After the fixed columns comes a column of
addresses for each tensor input, in the order of the inputs.
"""

NUMEL = 0
SCALAR_ROW = 1  # which row of the hyperparameter matrix applies
FIRST_ADDRESS = 2

ABSENT = -1  # in the NUMEL column: leave this parameter and its counters alone

# Triton only. A hyperparameter is a float64 followed by two addresses, of a float32 and a float64 on
# the device; at most one of the three is not zero.
WORDS_PER_SCALAR = 3
BLOCK_ELEMENTS = 2048
PROLOGUE_ROWS = 128
