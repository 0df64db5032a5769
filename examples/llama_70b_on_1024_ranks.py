"""One rank's FLOPs, memory and traffic in a training step of Llama 3 70B on 1,024 ranks.

It needs one CPU, no weights and no download: the tensors and the process group are both fake.
"""

import argparse
from functools import partial

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode  # torch has no public name for it.
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

import opcost


def build(layers):
    """Build Llama 3 70B on the meta device, with a checkpoint around each layer."""
    config = LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=layers,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
        use_cache=False,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    for layer in model.model.layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return model


def shard(model, mesh):
    """Split each layer by tensor parallelism, and shard the result with FSDP2 over the other ranks."""
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers if mesh["tensor"].size() > 1 else ():
        parallelize_module(layer, mesh["tensor"], plan, src_data_rank=None)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["data"], mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def optimizer_with_state(model):
    """Return AdamW after a first step, so that its moments are part of the counted memory."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def count_step(ranks=1024, tensor_parallel=8, layers=80, tokens=8192):
    """Count one training step on rank 0, with one sequence for each data-parallel group."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        shape = (ranks // tensor_parallel, tensor_parallel)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        model = build(layers)
        shard(model, mesh)
        with FakeTensorMode(allow_non_fake_inputs=True):
            model.to_empty(device="cpu")
            optimizer = optimizer_with_state(model)
            ids = torch.zeros(1, tokens, dtype=torch.int64)
            with opcost.Counter(model, strict=True) as counter:
                model(ids, labels=ids).loss.backward()
                optimizer.step()
        return counter.report
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--tensor-parallel", type=int, default=8, choices=(1, 2, 4, 8))
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--tokens", type=int, default=8192)
    print(count_step(**vars(parser.parse_args())))
