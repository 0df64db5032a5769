"""Compile one path of a trace tree: build its graph, partition that, and keep the kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch.fx import Graph, Node

from opcost.compiler.operands import CallValues
from opcost.errors import FuseError, OpcostError
from opcost.fusion.obstacles import obstacles_in, refusal
from opcost.fusion.proxy import escaped_proxy_error
from opcost.fusion.recorder import CallSite
from opcost.fusion.trace_tree import TraceNode
from opcost.graph.aliasing import Aliasing
from opcost.graph.autograd import Runner, TensorSequence
from opcost.graph.builder import GraphBuilder
from opcost.graph.kernel import Kernel, kernel_for
from opcost.graph.listing import operators_of
from opcost.graph.nodes import NodeOrigin, aten_name, origin_of, spec_of, view_parent
from opcost.graph.partition import partition
from opcost.graph.regions import FusionGroup, Region
from opcost.graph.runner import GraphFunction, WrapperCodegen, inputs_of, outputs_of, unfused_function
from opcost.graph.support import Policy
from opcost.lowering.fragment import TensorRef
from opcost.lowering.sizes import hint
from opcost.torch_private.kernels import modes_disabled

RUNS_PLAINLY = "no kernel takes these tensors or this use of autograd, so the function runs as plain torch"
EMITS = ("graph", "llvm", "asm", "triton", "ptx")


def _graph_of(last: TraceNode, returned: Sequence[TensorRef], tracked: Sequence[bool] = ()) -> Graph:
    """Build the FX graph of the path that ends at `last`. `tracked` marks the inputs that need a gradient."""
    builder, path = GraphBuilder(), last.path()
    given = [ref for step in path for ref in step.given]
    nodes: dict[TensorRef, Node] = {}
    for position, ref in enumerate(given):
        nodes[ref] = builder.input(ref.spec, requires_grad=position < len(tracked) and tracked[position])
    for step in path:
        if step.site:
            origin = NodeOrigin(step.site.operation, source=step.site, needs_grad=any(tracked), autocast=True)
            builder.replay(step.entries, nodes, origin)
    if not all(ref in nodes for ref in returned):
        raise escaped_proxy_error(CallSite.of("return"))
    return builder.output([nodes[ref] for ref in returned])


def run_unfused(last: TraceNode, wanted: Sequence[TensorRef], tensors: TensorSequence) -> TensorSequence:
    """Run a path as torch's own operators, and return the tensors that are wanted."""
    graph = _graph_of(last, wanted)
    results: TensorSequence = unfused_function(graph)(*tensors[: len(inputs_of(graph))])
    return results


def _copy_view_results(graph: Graph) -> None:
    """Replace a result that is the only view of a temporary by a copy of it.

    The copy joins the kernel, which then writes the result in its final shape, and no view has to be made.
    """
    aliasing, output = Aliasing(graph), graph.output_node()
    for result in output.all_input_nodes:
        base = aliasing.base(result)
        views = aliasing.aliases[base]
        if view_parent(result) is None or base.op == "placeholder" or aliasing.may_change(base):
            continue
        alone = all(len(node.users) == 1 for node in views) and "detach" not in map(aten_name, views)
        if alone and spec_of(result).is_dense:
            with graph.inserting_before(output):
                copy = GraphBuilder(graph).apply(
                    torch.ops.aten.clone.default, spec_of(result), origin_of(result), result
                )
            output.replace_input_with(result, copy)


def _kernel_of(group: FusionGroup) -> Kernel:
    found = group.translation
    assert found is not None
    # A trace has no symbols, so each size and number is its own hint.
    sizes, numbers = list(map(hint, found.sizes)), list(map(hint, found.numbers))
    return kernel_for(found.program, sizes, numbers, found.source_ops)


def _strides_of(node: Node) -> tuple[int, ...]:
    return tuple(map(hint, spec_of(node).strides))


class CompiledTrace:
    """The kernels for one path. The constructor raises `FuseError` if the path has work that none can do."""

    def __init__(self, last: TraceNode, returned: Sequence[TensorRef], tracked: Sequence[bool]) -> None:
        """`tracked` says which of the function's tensors need a gradient."""
        with modes_disabled():
            self._graph = graph = _graph_of(last, returned, tracked)
            is_complex = any(spec_of(node).dtype.is_complex for node in inputs_of(graph))
            self._plain: GraphFunction | None = None
            """The path as torch's operators, for complex arithmetic and for written inputs that overlap."""
            if is_complex or Aliasing(graph).written_inputs:
                self._plain = unfused_function(graph)
            _copy_view_results(graph)
            self._steps = partition(graph, Policy(whole_model=False))
        obstacles = obstacles_in(self._steps)
        if obstacles and not is_complex:  # Kernels take complex tensors only in a product viewed as real.
            raise refusal(obstacles)
        self._is_fused = not obstacles
        self._groups = [group for step in self._steps if isinstance(step, Region) for group in step.groups]
        self.kernel: Kernel | None = None
        """The only kernel, if it takes just the function's tensors and gives just its results."""
        self.positions: tuple[int, ...] = ()
        """The position of each of that kernel's inputs among the function's tensors."""
        self._strides = [[_strides_of(node) for node in group.inputs] for group in self._groups]
        """The strides of each kernel's inputs."""
        inputs = inputs_of(graph)
        if len(self._steps) == len(self._groups) == 1 and not self._plain:
            [group] = self._groups
            if group.outputs == list(outputs_of(graph)) and set(group.inputs) <= set(inputs):
                self.kernel = _kernel_of(group)
                self.positions = tuple(map(inputs.index, group.inputs))
                # A function may be traced for thousands of shapes, and its graph is the bulk of each trace.
                del self._graph, self._steps, self._groups

    @cached_property
    def _function(self) -> GraphFunction:
        """The generated function that runs all the steps, for a trace that is more than one `kernel`."""
        if self._plain and not self._is_fused:
            return self._plain
        writer = WrapperCodegen(self._graph, self._steps, native=False)
        return writer.function(inputs_of(self._graph), outputs_of(self._graph), self._plain)

    def run(self, tensors: TensorSequence) -> TensorSequence:
        """Run the kernels on the function's tensors, and return those in its result."""
        if self.kernel is None:
            results: TensorSequence = self._function(*tensors)
            return results
        return self.kernel([*map(tensors.__getitem__, self.positions)])

    def runner_for(self, tensors: TensorSequence) -> Runner:
        """Return `run` for calls that a guard has shown to be like this one. It needn't check them again."""
        if self.kernel is None or self.positions != tuple(range(len(tensors))):
            return self.run
        return self.kernel.runner_for(tensors) or self.run

    def run_symbolically(self, tensors: TensorSequence) -> TensorSequence | None:
        """Run `kernel`, if there is one, with the tensors' symbols in place of the sizes that were traced."""
        if (kernel := self.kernel) is None:
            return None
        operands, sizes = [tensors[at] for at in self.positions], list(kernel.sizes)
        for slot, tensor in reversed(list(zip(kernel.program.inputs, operands, strict=True))):
            for dim, size in zip(slot.dims, tensor.shape, strict=True):
                if dim and not isinstance(size, int):
                    sizes[dim[0]] = size // math.prod(kernel.sizes[axis] for axis in dim[1:])
        return kernel_for(kernel.program, sizes, kernel.numbers, kernel.source_ops)(operands)

    def code(self, emit: str, cpu: str | None = None) -> str:
        """List each kernel's graph or its generated code, and each call that is left to torch."""
        if emit not in EMITS:
            raise OpcostError(f"can't emit {emit!r}: choose from {', '.join(EMITS)}")
        if not self._is_fused:
            raise FuseError(RUNS_PLAINLY)
        kernels = [self.kernel] if self.kernel else list(map(_kernel_of, self._groups))
        texts = [_listing(*pair, emit, cpu) for pair in zip(kernels, self._strides, strict=True)]
        if self.kernel:
            return texts[0]
        parts, number = [], 0
        for step in self._steps:
            operations = ", ".join(dict.fromkeys(origin_of(node).operation for node in step.nodes))
            if isinstance(step, Region):
                number += 1
                parts.append(f"# kernel {number} of {len(texts)}: {operations}\n{texts[number - 1]}")
            elif operators_of(step) != ["opcost.require"]:
                parts.append(f"# plain torch: {operators_of(step)[0]}, for {operations}")
        return "\n\n".join(parts) or "# no kernel: it computes nothing"


def refusal_after(last: TraceNode, error: Exception) -> FuseError:
    """Make one error from that which ended a trace and the obstacles on the path before it."""
    results = [ref for step in last.path() for entry in step.entries for ref in entry.results[:1]]
    with modes_disabled():
        steps = partition(_graph_of(last, results), Policy(whole_model=False))
    return refusal([*obstacles_in(steps), str(error)])


def _listing(kernel: Kernel, strides: Sequence[Sequence[int]], emit: str, cpu: str | None) -> str:
    """Return one kernel's text in the form that `emit` names, for inputs with these strides."""
    if emit == "graph":
        return str(kernel.program)
    if emit in ("triton", "ptx"):
        from opcost.backends.cuda.launch import listing as cuda_listing

        return cuda_listing(kernel.program, kernel.sizes, kernel.numbers, strides, emit == "ptx")
    from opcost.backends.cpu.launch import listing

    return listing(kernel.program, CallValues(kernel.sizes, kernel.numbers, strides), emit == "asm", cpu)
