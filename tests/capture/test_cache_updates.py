"""A static key-value cache is updated inside the native run, with eager's effects and errors."""

import pytest
import torch
import torch.nn.functional as F

from tests.capture.helpers import Compiled, assert_close


def step(q, new, keys, length, offsets):
    positions = offsets + length
    length.add_(new.size(2))
    keys.index_copy_(2, positions, new * 2)
    repeated = keys[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
    return F.scaled_dot_product_attention(q, repeated, repeated), positions


def arguments(length=3, offsets=(0, 1), dtype=torch.float32):
    torch.manual_seed(0)
    q, new, keys = (torch.randn(2, *sizes, 40, dtype=dtype) for sizes in ((6, 1), (3, len(offsets)), (3, 9)))
    return q, new, keys, torch.tensor(length), torch.tensor(offsets)


def run(function, given):
    try:
        result = function(*given)
    except (IndexError, RuntimeError) as error:
        result = type(error)
    return result, [x.is_inference() or x._version > 0 for x in given]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offsets", [(0, 1), (4, 2, 4)])
@torch.no_grad()
def test_the_update_is_native_and_eagers(dtype, offsets):
    compiled, ours, theirs = Compiled(step), arguments(3, offsets, dtype), arguments(3, offsets, dtype)
    (found, changed), (expected, eager_changed) = run(compiled, ours), run(step, theirs)
    assert_close(found, expected)
    assert all(map(torch.equal, ours, theirs)) and changed == eager_changed
    assert not compiled.left and not any("clone" in region for region in compiled.regions)


@pytest.mark.parametrize("length", [9, -1, 2**62])
@torch.no_grad()
def test_a_position_outside_the_cache_raises_and_writes_nothing_there(length):
    ours, theirs = arguments(length, (0,)), arguments(length, (0,))
    assert run(Compiled(step), ours)[0] is run(step, theirs)[0] is IndexError
    assert all(map(torch.equal, ours, theirs))


@torch.no_grad()
def test_an_inference_tensor_is_not_written_outside_inference_mode():
    with torch.inference_mode():
        ours, theirs = arguments(), arguments()
    assert run(Compiled(step), ours)[0] is run(step, theirs)[0] is RuntimeError


@torch.no_grad()
def test_a_later_write_is_not_seen_through_repeated_heads():
    def function(q, new, keys, length, offsets):
        repeated = keys[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
        keys.index_copy_(2, offsets, new)
        return F.scaled_dot_product_attention(q, repeated, repeated)

    assert_close(Compiled(function)(*arguments()), function(*arguments()))


@torch.no_grad()
def test_inputs_that_come_to_overlap_run_as_in_eager_code():
    def function(total, other, x):
        before = other + 1
        total.add_(2**31 - 1)
        return (other + before).float() + x.exp()

    compiled = Compiled(function)
    for second in (1, 1, 0):
        results = []
        for side in (compiled, function):
            memory = torch.tensor([[5, 6], [7, 8]])
            results.append((side(memory[0], memory[second], torch.ones(2)), memory))
        assert_close(*results)


@torch.no_grad()
def test_sums_of_large_integers_are_exact_and_wrap():
    def function(a, b):
        return a + b, torch.add(a, b[:1], alpha=-3), b + 7

    a, b = torch.tensor([2**63 - 1, 2**53 + 1, -5]), torch.tensor([1, 2**60 + 1, -(2**63)])
    compiled = Compiled(function)
    assert all(map(torch.equal, compiled(a, b), function(a, b))) and not compiled.left
