import math

import pytest
import torch
import torch.nn.functional as F

from opcost.backends.cpu.products import AttentionShape, attention_job
from tests.backends.cpu.products.harness import Draw, assert_accurate, matrix, run

BY_POSITION, BY_HEAD = (0, 2, 1, 3), (0, 1, 2, 3)


def attend(draw, shape, q, k, v, mask):
    out = draw.empty((*q.shape[:3], shape.value_width), q.dtype, BY_POSITION)
    masks = [] if mask is None else [mask]
    job = attention_job(shape, *map(matrix, (q, k, v, out)), matrix(mask) if masks else None)
    run(draw, job, [q, k, v, *masks, out], [out])
    return out


@pytest.mark.parametrize("seed", range(14))
def test_random_attention(machine, seed):
    draw = Draw(seed)
    batch, kv_heads, dtype = draw.choice((1, 2)), draw.choice((1, 3)), draw.dtype()
    heads, width = kv_heads * draw.choice((1, 2)), draw.choice((5, 32, 64, 80, 200))
    queries, keys = draw.choice((1, 3, 5, 33, 130, 530)), draw.choice((1, 7, 64, 197, 1100))
    value_width = draw.choice((width, width, 19))
    shape = AttentionShape(
        batch, heads, kv_heads, queries, keys, width, value_width, width**-0.5, seed % 3 == 0
    )
    q, k, v = (
        draw.tensor((batch, *sizes), dtype, draw.choice((BY_POSITION, BY_HEAD)))
        for sizes in ((heads, queries, width), (kv_heads, keys, width), (kv_heads, keys, value_width))
    )
    mask, bias = None, torch.zeros(queries, keys)
    if seed % 2:
        mask = draw.tensor(
            [draw.choice((1, size)) for size in (batch, heads, queries)] + [keys], dtype, BY_HEAD
        )
        bias = mask = mask.masked_fill_(mask < -0.5, -math.inf).expand(batch, heads, queries, keys)
    if shape.causal:
        bias = bias + torch.full((queries, keys), -math.inf).triu(1)
    exact, eager = (
        F.scaled_dot_product_attention(*(x.to(d).contiguous() for x in (q, k, v, bias)), enable_gqa=True)
        for d in (torch.float64, torch.float32)
    )
    assert_accurate(attend(draw, shape, q, k, v, mask), eager, exact)


@pytest.mark.parametrize("group", [1, 3, 7])
@pytest.mark.parametrize("order", [BY_POSITION, BY_HEAD])
def test_one_query_with_shared_keys_and_a_mask_for_each_head(machine, monkeypatch, group, order):
    draw, heads, keys = Draw(group), 2 * group, 1100
    q, k, v = (draw.tensor((2, *sizes, 64), order=order) for sizes in ((heads, 1), (2, keys), (2, keys)))
    mask = draw.tensor((2, heads, 1, keys), order=BY_HEAD)
    shape, outs = AttentionShape(2, heads, 2, 1, keys, 64, 64, 0.125, False), []
    for threads in (1, 64):
        with monkeypatch.context() as patch:
            patch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            outs.append(draw.empty(q.shape, q.dtype, order))
            job = attention_job(shape, *map(matrix, (q, k, v, outs[-1], mask)))
        run(draw, job, [q, k, v, mask, outs[-1]], outs[-1:])
    exact, eager = (
        F.scaled_dot_product_attention(*(x.to(d).contiguous() for x in (q, k, v, mask)), enable_gqa=True)
        for d in (torch.float64, torch.float32)
    )
    assert_accurate(outs[0], eager, exact)
    assert torch.equal(*outs)


@pytest.mark.parametrize("queries", [3, 40])
def test_masked_rows_give_zeros_and_nan_spreads_along_its_row(queries):
    draw, keys = Draw(0), 1300
    q, k, v = (draw.tensor((1, 1, count, 16), order=BY_HEAD) for count in (queries, keys, keys))
    mask = torch.zeros(1, 1, queries, keys)
    mask[..., 0, :], mask[..., 1, :-1], mask[..., 2, 5] = -math.inf, -math.inf, math.nan
    out = attend(draw, AttentionShape(1, 1, 1, queries, keys, 16, 16, 0.25, False), q, k, v, mask)[0, 0]
    assert not out[0].any()
    assert torch.equal(out[1], v[0, 0, -1])
    assert out[2].isnan().all()
    assert out[3:].isfinite().all()
