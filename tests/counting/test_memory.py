import gc
import sys
import tracemalloc
import warnings
import weakref
from functools import partial
from importlib import import_module
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opcost
from tests.counting import transformer_models
from tests.counting.helpers import count
from tests.versions import needs_transformers_5

pytestmark = pytest.mark.filterwarnings("error")
DEVICES = pytest.mark.parametrize("device", ["cpu", "meta"])


@DEVICES
@pytest.mark.parametrize(
    ("function", "tensors_at_once"),
    [
        (lambda x: x.t()[1:], 1),
        (lambda x: x.exp_().sin_(), 1),
        (lambda x: x.exp().sin().cos().tan(), 3),
        (lambda x: torch.cat([x + 1, x + 2]), 5),
    ],
)
def test_peak_memory(function, tensors_at_once, device):
    report = count(function, torch.ones(10, 10, device=device))
    assert (report.peak_bytes, report.saved_bytes) == (400 * tensors_at_once, 0)


@DEVICES
def test_memory_of_a_small_network(device):
    model = nn.Sequential(nn.Linear(10, 20, bias=False), nn.ReLU(), nn.Linear(20, 5, bias=False)).to(device)
    x = torch.ones(100, 10, device=device)
    report = count(model, x)
    assert report.saved_bytes == 4 * (1000 + 2000)  # The input, and ReLU's result, which two nodes share.
    assert report.peak_bytes == 4 * (300 + 1000 + 2 * 2000)
    assert count(model, x, backward=True).saved_bytes == report.saved_bytes
    with torch.no_grad():
        assert count(model, x).saved_bytes == 0


@DEVICES
def test_a_result_that_only_its_own_node_saves(device):
    class Model(nn.Module):
        def forward(self, x):
            return {"out": (-x.exp()).tanh()}

    model, x = Model(), torch.ones(100, device=device, requires_grad=True)
    with opcost.Counter(model) as counter:
        model(x)
    assert counter.report.saved_bytes == count(model, x).saved_bytes == 800


@DEVICES
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_saves_only_its_input(device, reentrant):
    block = nn.Sequential(nn.Linear(10, 50), nn.Tanh(), nn.Linear(50, 10)).to(device)
    x = torch.ones(100, 10, device=device, requires_grad=True)
    assert count(partial(checkpoint, block, use_reentrant=reentrant), x, backward=True).saved_bytes == 4000


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_saved_memory_is_what_autograds_hooks_see(name):
    model, inputs = transformer_models.build(name)
    inputs |= {"labels": inputs["input_ids"], "use_cache": False}
    weights = {t.untyped_storage().data_ptr() for t in [*model.parameters(), *model.buffers()]}
    saved = weakref.WeakSet()  # What a discarded branch of the graph saved doesn't count.

    def pack(tensor):
        saved.add(box := partial(tensor.detach().untyped_storage))
        return box

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: None):
        loss = model(**inputs).loss
    sizes = {box().data_ptr(): box().nbytes() for box in saved}
    del loss
    expected = sum(size for address, size in sizes.items() if address not in weights)
    # The hooks don't see the Python numbers that a product saves as tensors of 8 bytes.
    assert 0 <= opcost.count(model, inputs, backward=True).saved_bytes - expected <= 8 * 8


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_attention_saves_an_additive_copy_of_a_boolean_mask(device, dtype):
    def two_layers(x, mask):
        for _ in range(2):
            x = nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=mask)
        return x

    x = torch.ones(2, 3, 8, 4, device=device, dtype=dtype, requires_grad=True)
    mask = torch.ones(2, 1, 8, 8, device=device, dtype=torch.bool)
    plain, boolean, additive = (
        count(partial(two_layers, mask=given), x, backward=True).saved_bytes
        for given in (None, mask, mask.to(dtype))
    )
    one_mask = 2 * 8 * 8 * dtype.itemsize
    assert (boolean - plain, additive - plain) == (2 * one_mask, one_mask)


@pytest.mark.parametrize(("device", "steps"), [("cpu", 1000), ("meta", 300)])
def test_a_counter_left_on_does_not_grow(device, steps):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(2, 4, device=device)).sum().backward()
            optimizer.step()
        gc.collect()
        sys._clear_type_cache()  # It holds up to 4,096 of the attribute names that torch's C++ makes.
        return tracemalloc.get_traced_memory()[0]

    with opcost.Counter(model) as counter:
        train(steps - 150)
        early = counter.report
        tracemalloc.start()
        try:
            before, after = train(50), train(100)
        finally:
            tracemalloc.stop()
    late = counter.report
    assert after - before < 28 * 100  # Less than one Python integer for each step.
    assert (late.peak_bytes, late.saved_bytes) == (early.peak_bytes, early.saved_bytes)
    assert late.by_module()["2"].backward.macs == steps * 16


def training_step(model, optimizer, inputs):
    def step():
        output = model(**inputs) if isinstance(inputs, dict) else model(inputs)
        (output.loss if isinstance(inputs, dict) else output.square().mean()).backward()
        del output
        optimizer.step()
        optimizer.zero_grad()

    return step


@DEVICES
@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_memory_by_kind_in_a_training_step(device, with_model, earlier_steps):
    model = nn.Sequential(*(nn.Linear(50, 50, bias=False) for _ in range(4))).to(device)
    model[0].requires_grad_(False)
    step = training_step(model, torch.optim.Adam(model.parameters()), torch.ones(1, 50, device=device))
    for _ in range(earlier_steps):
        step()
    with opcost.Counter(model if with_model else None) as counter:
        step()
    report, layer = counter.report, 4 * 50 * 50
    memory = report.memory
    assert (memory.weights, memory.gradients, memory.cache) == (4 * layer, 3 * layer, 0)
    assert 0 <= memory.optimizer - 6 * layer <= 3 * 4  # Two moments, and a step count for each.
    assert sum(memory.values()) == memory.total == report.peak_bytes
    assert (report.trainable_params, report.active_params, report.setup.notes) == (7500, 10000, ())


@DEVICES
def test_activations_and_the_note_on_optimizer_state(device):
    model = nn.Sequential(nn.Linear(10, 20, bias=False), nn.ReLU(), nn.Linear(20, 5, bias=False)).to(device)
    x = torch.ones(100, 10, device=device)
    assert dict(count(model, x).memory) == {
        "weights": 1200,
        "gradients": 0,
        "optimizer": 0,
        "cache": 0,
        "activations": 2 * 8000,
        "other": 4000,
    }
    report = count(model, x, backward=True)
    assert "optimizer state is left out" in report.setup.notes[0]
    assert (report.modules["2"].inputs, report.modules["2"].outputs) == (("100x20",), ("100x5",))


@needs_transformers_5("in 4, Llama can't run on meta tensors outside `count`")
@DEVICES
@torch.no_grad()
def test_a_key_value_cache_counts_once(device):
    warnings.simplefilter("ignore", FutureWarning)
    model, inputs = transformer_models.build("llama", device)
    per_token = 2 * 2 * transformer_models.BATCH * 16 * 4  # Keys and values of 16 floats, in two layers.
    assert opcost.count(model, inputs).memory.cache == 8 * per_token
    with opcost.Counter():
        past = model(inputs["input_ids"].repeat(1, 50)).past_key_values
    step = opcost.count(model, {"input_ids": inputs["input_ids"][:, :1], "past_key_values": past})
    assert (
        400 * per_token <= step.memory.cache <= 401 * per_token * 5 // 4
    )  # One tensor of four is being replaced.


def test_fsdps_buffers_do_not_grow_with_the_batch():
    import_module("torch.distributed.fsdp")  # It defines the operator.

    def gather(x):
        gathered = torch.empty(1000)
        torch.ops.fsdp.split_with_sizes_copy(gathered, [1000], -1, out=[torch.empty(1000)])
        return gathered, x * 2

    report = count(gather, torch.ones(10))
    assert (report.memory.weights, report.memory.activations, report.memory.other) == (4000, 0, 4000 + 40)
    assert max(sample.batch_bytes for sample in report.memory_samples) == 2 * 40


def peak_by_torchs_allocator(step):
    """The most bytes that a step has allocated at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("name", ["mlp", "convolutions", "llama", "checkpointed llama"])
def test_the_peak_is_within_5_percent_of_torchs_allocation_records(name):
    warnings.simplefilter("ignore")
    if name == "mlp":
        model, inputs = (
            nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 64)),
            torch.randn(256, 256),
        )
    elif name == "convolutions":
        blocks = (nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(12))
        model, inputs = nn.Sequential(*blocks), torch.randn(4, 8, 64, 64)
    else:
        model, ids = transformer_models.build("llama")[0], torch.randint(96, (8, 128))
        inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
        if name != "llama":
            model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters())
    step = training_step(model, optimizer, inputs)
    step()
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    resting = [*model.parameters(), *model.buffers(), *state, inputs["labels"] if "llama" in name else inputs]
    expected = sum(tensor.nbytes for tensor in resting) + peak_by_torchs_allocator(step)
    with opcost.Counter(model) as counter:
        step()
    print(name, counter.report.peak_bytes / expected)
    assert counter.report.peak_bytes == pytest.approx(expected, rel=0.05)
