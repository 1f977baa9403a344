"""The functions that tasks call for tables, indices and reductions."""

DOUBLE_TAG = 1  # It is added to the address of a number on the device that is a float64 and not a float32.

HELPERS = f'''

@jit
def load_number(tagged):
    """From a tagged address on the device. A null address gives zero."""
    is_double = (tagged & {DOUBLE_TAG}) != 0
    single = tl.load(tagged.to(tl.pointer_type(tl.float32)), mask=(tagged != 0) & ~is_double, other=0)
    double = tl.load((tagged - {DOUBLE_TAG}).to(tl.pointer_type(tl.float64)), mask=is_double, other=0)
    return tl.where(is_double, double, single.to(tl.float64))


@jit
def store_number(tagged, number):
    is_double = (tagged & {DOUBLE_TAG}) != 0
    tl.store(tagged.to(tl.pointer_type(tl.float32)), number.to(tl.float32), mask=(tagged != 0) & ~is_double)
    tl.store((tagged - {DOUBLE_TAG}).to(tl.pointer_type(tl.float64)), number, mask=is_double)


@jit
def scalar(numbers, addresses, place, live):
    """A hyperparameter, from the table itself or from a tensor on the device."""
    tagged = tl.load(addresses + place, mask=live, other=0)
    return tl.where(tagged == 0, tl.load(numbers + place, mask=live, other=0), load_number(tagged))


@jit
def is_flagged(found_inf):
    flag = tl.load(found_inf.to(tl.pointer_type(tl.float32)), mask=found_inf != 0, other=0)
    return tl.where(flag == 0, 0, 1)


@jit
def must_skip(square, found_inf, skipped_steps):
    """A norm that is not finite skips the step only if there is a count of such steps."""
    return is_flagged(found_inf) | tl.where(square * 0 == 0, 0, tl.where(skipped_steps != 0, 1, 0))


@jit
def quotients(start, steps, divisor):
    """`(start + steps) // divisor` for a few steps, with only one division in 64 bits."""
    first = start // divisor
    near = tl.minimum(divisor, 1 << 30)
    gap = tl.minimum((first + 1) * divisor - start, near)
    return first + ((steps.to(tl.uint32) + (near - gap).to(tl.uint32)) // near.to(tl.uint32)).to(tl.int64)


# `tl.sum` and `tl.max` are compiled functions, which the interpreter cannot call. It knows their parts.
@jit
def sum_along(x, axis: tl.constexpr):
    return tl.reduce(x, axis, tl.standard._sum_combine)


@jit
def max_along(x, axis: tl.constexpr):
    largest = tl.reduce(tl.where(x != x, 0, x), axis, tl.standard._elementwise_max)
    return largest + sum_along(tl.where(x != x, x, 0), axis)
'''

IDENTITIES = {"sum": "0.0", "max": "float('-inf')"}
COMBINE = {"sum": "{0} + {1}", "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)"}

for _op, _identity in IDENTITIES.items():
    HELPERS += f"""

@jit
def {_op}_of(doubles, count):
    lanes = tl.full([2048], {_identity}, tl.float64)
    done = tl.full([], 0, tl.int64)
    while done < count:
        places = done + tl.arange(0, 2048)
        loaded = tl.load(doubles + places, mask=places < count, other={_identity})
        lanes = {COMBINE[_op].format("lanes", "loaded")}
        done += 2048
    return {_op}_along(lanes, 0)
"""
