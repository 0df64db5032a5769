import numpy as np
import pytest

from opcost import OpcostError
from opcost.costs import Cost


def test_costs_add_and_scale_field_by_field():
    total = Cost(macs=1, ops=2, special={"exp": 3}, bytes=4) + Cost(ops=5, special={"exp": 1, "log": 2}) * 2
    assert total == Cost(macs=1, ops=12, special={"exp": 5, "log": 4}, bytes=4)


def test_counts_stay_exact_past_64_bits():
    assert (Cost(macs=np.int64(2**62)) * 2**10).macs == 2**72


def test_bytes_left_out_differ_from_none_moved():
    assert (Cost(ops=1) + Cost(ops=1)).bytes is None
    assert (Cost(ops=1) + Cost(bytes=0)).bytes == 0


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"macs": -1}, "macs"),
        ({"ops": 1.5}, "ops"),
        ({"bytes": "8"}, "bytes"),
        ({"special": {"exp": -1}}, "exp"),
        ({"special": 3}, "special"),
    ],
)
def test_a_bad_count_is_named(fields, named):
    with pytest.raises(OpcostError, match=named):
        Cost(**fields)
