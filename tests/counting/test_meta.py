import pytest
import torch

import opcost
from opcost.counting import meta as meta_tensors
from tests.counting import transformer_models
from tests.counting.helpers import count, meta


def test_repeated_layers_ask_torch_for_shapes_once(monkeypatch):
    runs = []
    run = meta_tensors.run
    monkeypatch.setattr(meta_tensors, "run", lambda op, *rest: runs.append(op) or run(op, *rest))
    report = count(torch.nn.Sequential(*[torch.nn.GELU() for _ in range(10)]), meta(3, 4))
    assert (len(runs), report.flops) == (1, 10 * 12 * 5)


@pytest.mark.parametrize("name", ["t5", "mamba"])
def test_the_cache_changes_no_figure(name, monkeypatch):
    model, inputs = transformer_models.build(name, "meta")
    cached = opcost.count(model, inputs, backward=True)
    monkeypatch.setattr(meta_tensors.MetaCache, "replay", lambda *_: None)
    assert opcost.count(model, inputs, backward=True) == cached


def test_calls_that_only_look_alike_are_told_apart():
    def calls():
        x, y, whole = meta(2, 3), meta(2, 3), meta(2, 3, dtype=torch.int32)
        target = meta(0)
        results = [
            x * x,
            x * y,
            whole * 1,
            whole * 1.0,
            x.t().exp(),
            meta(3, 2).exp(),
            x.clone().unsqueeze_(0),
        ]
        results += [x.add_(y), torch.add(x, y, out=target), *x.max(0), torch.ops.aten._unsafe_view(x, [6])]
        return [
            (t.shape, t.stride(), t.dtype, t is x, t.untyped_storage() is x.untyped_storage())
            for t in results
        ]

    with opcost.Counter() as counter:
        observed = calls(), calls()
    assert observed == (calls(), calls())
    assert counter.report.by_op()["aten.mul"].bytes == 2 * 24 * (2 + 3 + 2 + 2)
