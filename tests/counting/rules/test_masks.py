"""The unmasked figure counts the pairs that can really attend."""

import itertools

import pytest
import torch
import transformers as hf
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as attention

import opcost
from opcost.counting import mask_tiles
from opcost.counting.pricing import price
from tests.counting.helpers import count, meta
from tests.versions import needs_torch

aten = torch.ops.aten


def window(i, j, device):
    return (j <= i) & (j > i - 8)


def documents(i, j, device):
    return (j <= i) & (i // 16 == j // 16)


def as_bias(i, j, device):
    return torch.where(window(i, j, device), torch.tensor(0.0, device=device), -torch.inf)


def from_triangles(i, j, device):
    return torch.ones(64, 64, dtype=torch.bool, device=device).tril().triu(-7)


def filled_in_place(i, j, device):
    return torch.zeros(64, 64, device=device).masked_fill_(~documents(i, j, device), -1e9)


def by_distance(i, j, device):
    return ((i - j).abs() < 8) & (i - j >= 0)


MASKS = {window: 30976, documents: 34816, as_bias: 30976, from_triangles: 30976}
MASKS |= {filled_in_place: 34816, by_distance: 30976}


@pytest.mark.parametrize("device", ["cpu", "meta", "meta in tiles"])
@pytest.mark.parametrize("make", MASKS, ids=lambda make: make.__name__)
def test_windows_and_packed_documents(make, device, monkeypatch):
    if device == "meta in tiles":
        monkeypatch.setattr(mask_tiles, "_WHOLE_BYTES", 1024)
        monkeypatch.setattr(mask_tiles, "_TILE", 24)

    def attend(q):
        index = torch.arange(64, device=q.device)
        return attention(q, q, q, make(index[:, None], index, q.device).expand(1, 1, 64, 64))

    q = torch.randn(1, 2, 64, 16, device=device.split()[0], requires_grad=True)
    report = count(attend, q, backward=True)
    assert (report.forward.macs, report.forward.unmasked_macs) == (2 * 64 * 64 * 32, MASKS[make])
    assert report.backward.causal_macs == 2 * MASKS[make]
    assert not report.setup.notes


def test_a_mask_that_cannot_be_read_gets_a_note():
    q = meta(1, 2, 8, 4)
    report = count(attention, q, q, q, meta(1, 1, 8, 8, dtype=torch.bool))
    assert report.unmasked_macs == report.macs
    assert "mask has no values" in report.setup.notes[0]


def test_attention_that_is_written_out_gets_a_note():
    def attend(q, mask):
        return (q @ q.mT + mask).softmax(-1) @ q

    assert "written out" in count(attend, torch.randn(2, 8, 4), torch.randn(8, 8)).setup.notes[0]


def test_a_long_sliding_window_from_a_config():
    config = hf.MistralConfig(num_hidden_layers=1, sliding_window=4096)
    with torch.device("meta"):
        model, ids = hf.MistralModel(config), torch.ones(1, 32768, dtype=torch.long)
    row = opcost.count(model, ids).by_op()["aten.scaled_dot_product_attention"]
    assert row.unmasked_macs == 8192 * sum(min(i + 1, 4096) for i in range(32768))


@pytest.mark.parametrize(
    ("left", "right", "causal"), [(None, None, True), (3, 0, True), (2, 1, False), (-1, 2, False)]
)
def test_flash_windows_are_aligned_with_the_last_key(left, right, causal):
    q, k = meta(1, 16, 1, 8), meta(1, 40, 1, 8)
    args = (q, k, k, None, None, 16, 40, 0.0, causal, False)
    cost = price(
        aten._flash_attention_forward.default,
        args,
        {"window_size_left": left, "window_size_right": right},
        None,
    )
    first, last = (-99 if left in (None, -1) else -left), (0 if causal else right)
    visible = sum(first <= j - (i + 24) <= last for i, j in itertools.product(range(16), range(40)))
    assert cost.macs - cost.masked_macs == visible * 16


def test_causal_flash_attention_with_few_queries():
    q, k = meta(1, 1, 16, 8), meta(1, 1, 1024, 8)
    cost = price(aten._scaled_dot_product_flash_attention.default, (q, k, k, 0.0, True), {}, None)
    assert cost.masked_macs == 120 * 16


@needs_torch("2.13", "varlen_attn's window")
@pytest.mark.parametrize("starts_on", ["cpu", "meta"])
@pytest.mark.parametrize(("sides", "visible"), [((-1, -1), 64 + 576), ((-1, 0), 36 + 300), ((1, 0), 15 + 47)])
def test_variable_lengths(starts_on, sides, visible):
    starts = torch.tensor([0, 8, 32], dtype=torch.int32).to(starts_on)
    q = meta(32, 2, 16, dtype=torch.bfloat16).requires_grad_()
    report = count(
        lambda q: varlen_attn(q, q, q, starts, starts, 24, 24, window_size=sides), q, backward=True
    )
    assert (report.forward.macs, report.forward.unmasked_macs) == (40960, visible * 64)
    assert report.backward.macs == 2 * 40960
    assert any("lengths" in note for note in report.setup.notes) == (starts_on == "meta")


@pytest.mark.filterwarnings("ignore")
def test_a_flex_window_is_counted_in_slices(monkeypatch):
    monkeypatch.setattr("opcost.counting.rules.masks._PAIRS_AT_ONCE", 64 * 5)
    mask = create_block_mask(lambda b, h, i, j: window(i, j, None), None, None, 64, 64, device="cpu")
    assert (
        count(lambda q: flex_attention(q, q, q, block_mask=mask), torch.randn(1, 2, 64, 16)).unmasked_macs
        == 30976
    )
