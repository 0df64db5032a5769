"""What happens around a model in a service: odd inputs, bad requests, and other models in the process."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import platformdirs
import pytest
import torch
from torch import nn

import opcost
from opcost.torch_private.dynamo_saved_frames import CAN_SAVE_FRAMES
from tests.acceleration.helpers import Lambda, accelerated, assert_close, convnet, mlp

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.variants
def test_one_item_with_any_stride_in_its_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCOST_CACHE", str(tmp_path))
    rows, image = torch.randint(9, (2, 5)), np.random.default_rng(0).random((3, 6, 7), "f")
    texts = [torch.from_numpy(np.arange(5)[None]), rows[:1, :3], rows[:1, -1:], rows[0, :, None].T]
    for _ in range(2):  # The second time, the graphs come from disk.
        encoder = nn.Sequential(nn.Embedding(9, 16), mlp()[0]).eval()
        gray = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU()).eval()
        for model, example, inputs in (
            (encoder, rows, texts),
            (*convnet(), [torch.from_numpy(image[None])]),
            (gray, torch.randn(2, 1, 6, 6), [torch.from_numpy(image[0][None, None])]),
        ):
            _, plain = accelerated(model, example, on_miss="raise")
            for x in inputs:
                torch.testing.assert_close(model(x), plain(x), rtol=1e-4, atol=1e-4, check_stride=True)


def test_one_channel_in_another_memory_format():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU()).eval()
    _, plain = accelerated(model, torch.randn(1, 1, 6, 6))
    x = torch.randn(1, 6, 6, 1).permute(0, 3, 1, 2)
    torch.testing.assert_close(model(x), plain(x), check_stride=True)


def test_a_model_that_reads_such_a_stride():
    model = Lambda(lambda self, x: x.tanh() + x.stride(0))
    _, plain = accelerated(model, torch.randn(1, 16))
    assert_close(model(x := torch.randn(1, 32)[:, :16]), plain(x))


def test_bad_requests_leave_room_for_captures(monkeypatch):
    monkeypatch.delenv("OPCOST_DEBUG")  # That would raise the failed trace's own error.
    model, x = mlp()
    result, plain = accelerated(model, x, on_miss="capture")
    for _ in range(17):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.randn(4, 15))
    assert_close(model(x[:1]), plain(x[:1]))
    assert (result.hits, result.misses) == (1, {})


@pytest.mark.variants
def test_models_that_are_accelerated_in_several_threads():
    models = [nn.Sequential(nn.Linear(16, width), nn.Tanh()).eval() for width in (8, 9, 10)]
    plain, x = copy.deepcopy(models), torch.randn(8, 16)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda model: opcost.accelerate(model, x), models))
    for model, twin, result in zip(models, plain, results, strict=True):
        assert_close([model(x), model(x[:1])], [twin(x), twin(x[:1])])
        assert result.hits == 2


@pytest.mark.skipif(not CAN_SAVE_FRAMES, reason="needs torch 2.14 to save graphs")
def test_two_models_that_differ_only_in_a_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCOST_CACHE", str(tmp_path))
    x, cached = torch.randn(8, 16), []
    for eps in (1e-5, 0.5, 1e-5, 0.5):
        result, plain = accelerated(model := nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16, eps)), x)
        assert_close(model(x), plain(x))
        cached.append(result.cached)
    assert cached == [False, False, True, True]


@pytest.mark.variants
def test_a_neighbour_in_the_cache_vouches_for_no_variant(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCOST_CACHE", str(tmp_path))
    for max_norm in (1.0, None, 1.0):  # With a norm, each call writes to the table.
        model = nn.Sequential(nn.Embedding(9, 16, max_norm=max_norm), nn.Linear(16, 16)).eval()
        _, plain = accelerated(model, torch.randint(9, (4, 5)))
        assert torch.equal(model[0].weight, plain[0].weight)


def test_a_user_with_no_home(monkeypatch):
    def fail(*_):
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("OPCOST_CACHE")
    monkeypatch.setattr(platformdirs, "user_cache_path", fail)
    assert opcost.accelerate(*mlp()).swaps


class Joined(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.join = join

    def forward(self, **parts):
        return self.join(parts)


def replaced_first(parts):
    parts["a"] = parts["a"] * 2
    return torch.cat([parts[name] for name in parts]).tanh()


@pytest.mark.parametrize(
    "join",
    [
        lambda parts: torch.cat(list(parts.values())).tanh(),
        lambda parts: torch.cat([part for _, part in dict(parts).items()]).tanh(),
        lambda parts: torch.cat([*parts.copy().values()]).tanh(),
        lambda parts: {**parts, "c": parts["a"].tanh()},
        replaced_first,
    ],
)
def test_keywords_whose_order_the_model_uses(tmp_path, monkeypatch, join):
    monkeypatch.setenv("OPCOST_CACHE", str(tmp_path))
    a, b = torch.randn(2, 4, 4)
    for example in ({"a": a, "b": b}, {"a": a, "b": b}, {"b": a * 0, "a": b * 0}):
        model = Joined(join)
        assert opcost.accelerate(model, kwargs=example).swaps
        for parts in ({"a": a, "b": b}, {"b": b, "a": a}):
            ours, expected = model(**parts), Joined(join)(**parts)
            assert_close(ours, expected)
            assert not isinstance(ours, dict) or list(ours) == list(expected)


def test_keywords_in_another_order_as_a_pipeline_gives_them(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setenv("OPCOST_CACHE", str(tmp_path))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"input_ids": torch.randint(9, (2, 5)), "attention_mask": torch.ones(2, 5, dtype=torch.int64)}
    reverse = dict(reversed(tokens.items()))
    for example, other, is_cached in ((tokens, reverse, False), (reverse, tokens, CAN_SAVE_FRAMES)):
        model = transformers.BertForTokenClassification(transformers.BertConfig(vocab_size=9, **sizes)).eval()
        expected = model(**other).logits
        result = opcost.accelerate(model, kwargs=example, on_miss="raise")
        assert_close(model(**other).logits, expected)
        assert (result.cached, result.hits) == (is_cached, 1)
