"""The suite's own `one_in` marker drops no value of any parameter."""

from itertools import product

import pytest
from sampling import chosen


@pytest.mark.parametrize(("share", "count"), [(1, 30), (3, 10), (100, 5)])
def test_a_share_is_kept_and_every_value_appears(share, count):
    cases = [set(values) for values in product("abcde", "xyz", (0, 1))]
    kept = chosen(cases, share)
    assert len(set(kept)) == count
    assert set().union(*(cases[at] for at in kept)) == set().union(*cases)


def test_values_that_run_anyway_need_no_case():
    assert chosen([{name, "triton"} for name in "abcdef"], 3, covered="abcdef") == [0, 3]
