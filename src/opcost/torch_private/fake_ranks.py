"""Running one process as rank 0 of a simulated cluster, on meta tensors.

torch's fake process group sends nothing, but FSDP2 still wants its parameters on a real device with streams.
FSDP2 would run on fake tensors, but transformers takes other code paths for those. So we tell FSDP2 that its
device is meta, and give it the CPU's streams, which do nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

import torch
import torch.distributed as dist

from opcost.torch_private.patching import patched

_FSDP = "torch.distributed.fsdp._fully_shard"


@contextmanager
def fake_ranks(ranks: int) -> Iterator[None]:
    """Make a fake process group of ``ranks`` ranks the default one inside the block."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # The import registers the back end.

    if not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::_allgather_base_", "Meta"):  # Older torch.
        import_module("torch.distributed._tools.fake_collectives")

    def part(name: str) -> object:
        return import_module(f"{_FSDP}.{name}")

    group = import_module(f"{_FSDP}._fsdp_param_group").FSDPParamGroup
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(patched(part("_fully_shard"), "_get_device_from_mesh", _meta))
        stack.enter_context(patched(group, "_validate_no_meta_params", lambda _: None))
        for name in ("_fsdp_collectives", "_fsdp_param_group", "_fsdp_state"):
            stack.enter_context(patched(part(name), "_get_device_handle", lambda _: torch.cpu))
        yield


def _meta(_: object) -> torch.device:
    return torch.device("meta")
