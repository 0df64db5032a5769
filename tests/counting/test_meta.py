import pytest
import torch

import opcost
from opcost.counting import meta as meta_tensors
from opcost.counting.assumptions import FINITE_VALUES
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


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "overflows",
    [
        lambda x: not torch.isfinite(x).all(),
        lambda x: torch.isinf(x).any() or torch.isnan(x).any(),
        lambda x: (x.isinf() | x.isnan()).any(),
    ],
)
def test_unknown_values_of_any_size_are_taken_as_finite_and_known_ones_are_tested(overflows, mode):
    def model(x):
        assert not overflows(x)

    def known(x):
        assert overflows(x.new_full((2,), torch.inf))

    with mode():
        x = meta(2**20, 2**20, dtype=torch.float16)
        assert FINITE_VALUES in count(model, x).setup.notes
        assert FINITE_VALUES not in count(known, x).setup.notes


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


def on_both_devices(run, name="llama"):
    """The reports of ``run(model, inputs)`` on the CPU and on meta tensors."""
    return [run(*transformer_models.build(name, device)) for device in ("cpu", "meta")]


@pytest.mark.parametrize("how", ["arguments", "closure", "counter"])
@pytest.mark.parametrize("extra", ["attention_mask", "use_cache", "checkpointing"])
def test_a_llama_that_looks_at_its_inputs(extra, how):
    def run(model, inputs):
        mask = torch.ones_like(inputs["input_ids"])
        inputs |= {"attention_mask": mask} if extra == "attention_mask" else {"use_cache": False}
        if extra == "checkpointing":
            model.gradient_checkpointing_enable()
        if how != "counter":
            return opcost.count(
                *((model, inputs) if how == "arguments" else [lambda: model(**inputs)]), backward=True
            )
        with opcost.Counter(model) as counter:
            model(**inputs).logits.sum().backward()
        return counter.report

    real, planned = on_both_devices(run)
    assert (planned.macs, planned.unmasked_macs) == (real.macs, real.unmasked_macs)
    assert bool(planned.recompute.macs) == (extra == "checkpointing")
    assert any("no padding" in note for note in planned.setup.notes) == (extra == "attention_mask")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("samples", [False, True])
def test_generation_runs_to_its_limit(samples):
    def run(model, inputs):
        least = {} if inputs["input_ids"].is_meta else {"min_new_tokens": 4}
        return opcost.count(model.generate, {**inputs, **least, "max_new_tokens": 4, "do_sample": samples})

    real, planned = on_both_devices(run)
    assert (planned.macs, planned.memory.cache) == (real.macs, real.memory.cache)
    assert any("length limit" in note for note in planned.setup.notes)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_autocast(checkpointing):
    def run(model, inputs):
        if checkpointing:
            model.gradient_checkpointing_enable()
        step = torch.autocast("cpu", torch.bfloat16)(lambda: model(**inputs, labels=inputs["input_ids"]))
        return opcost.count(step, backward=True)

    real, planned = on_both_devices(run)
    for figure in ("macs", "bytes", "saved_bytes", "peak_bytes"):
        assert getattr(planned, figure) == pytest.approx(getattr(real, figure), rel=0.01), figure
    products = [entry for entry in planned.entries if entry.op == "aten.mm"]
    assert {dtype for entry in products for dtype in entry.macs_by_dtype} == {"bfloat16"}


def test_values_follow_writes_and_long_chains():
    def steps(x):
        total = torch.zeros(2, dtype=torch.long, device=x.device)
        for _ in range(500):
            total = total + 1
        first = total[:1].clone()
        total[0] += 3
        return x.new_ones(int(total[0] - first)) * 2

    assert count(steps, meta(1)).by_op()["aten.mul"].flops == 3


def test_large_values_that_nobody_asks_for_are_never_computed(monkeypatch):
    def chain():
        x = torch.ones(1024, 1024, device="meta")
        for _ in range(100):
            x = x @ x

    monkeypatch.setattr("opcost.counting.lazy_values.LazyStorage.evaluate", lambda _: pytest.fail("computed"))
    assert count(chain).macs == 100 * 1024**3


def test_a_failure_on_assumed_values_says_so():
    def model(input_ids):
        if not (input_ids == 99).any():
            raise ValueError("no image token")

    with pytest.raises(opcost.OpcostError, match="assumed for its meta inputs: no image token"):
        opcost.count(model, meta(1, 4, dtype=torch.long))
