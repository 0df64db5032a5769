"""Generate the Python function that runs a partitioned graph, as Inductor generates its wrapper.

Neighbouring regions that can run natively become one call into compiled code. Between such calls stand
torch's operators, and the kernels that have to go through `Kernel` because of autograd, a GPU or a dispatch
mode.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from torch.fx import Graph, Node
from torch.fx.node import Argument

from opcost.graph.aliasing import Aliasing
from opcost.graph.kernel import Kernel, kernel_for
from opcost.graph.memory import MemoryPlan, plan_memory
from opcost.graph.namespace import Namespace
from opcost.graph.nodes import (
    aten_name,
    base_and_offset,
    first_arg,
    is_barrier,
    is_data,
    is_getitem,
    is_inlined_view,
    is_opaque,
    is_tensor,
    notes_of,
    origin_of,
    producer,
    results_of,
    spec_of,
    without_detaches,
    written_by,
)
from opcost.graph.regions import FrozenNodes, GraphStep, Region, TorchCall
from opcost.graph.runtime_helpers import (
    OverlapCheck,
    cached_arange,
    may_overlap,
    require_spec,
    require_strides,
    run_in_place,
    start_writing,
)
from opcost.graph.trained_products import arguments_for, multiply
from opcost.lowering.products import ATTENTION
from opcost.lowering.sizes import Symbolic
from opcost.torch_private.kernels import without_autocast

if TYPE_CHECKING:
    from opcost.graph.native import NativeRuns

GraphFunction = Callable[..., Any]
"""A function that takes a graph's inputs and returns its outputs."""
_NEED_EAGER_LAYOUT = ("native_group_norm", ATTENTION)  # Our kernels take any layout, and torch's don't.


def can_run_natively(step: GraphStep) -> bool:
    """Return whether a step is a CPU region that needs no gradient and has no write-backs."""
    if not isinstance(step, Region) or step.needs_grad or step.in_place:
        return False
    return all(
        spec_of(node).device.type == "cpu" for node in (*step.inputs, *step.outputs) if is_tensor(node)
    )


def _is_unchecked(node: Node) -> bool:
    """Return whether a value may differ from its spec, as it may be a view that a copy mustn't replace."""
    return is_opaque(node) and is_barrier(node)


def symbols_of(graph: Graph) -> dict[str, tuple[Node, str]]:
    """Map each symbol to the input that supplies it and the code that reads it, such as `.size(1)`."""
    inputs = graph.find_nodes(op="placeholder", sort=False)
    return {name: (node, code) for node in inputs for name, code in node.meta.get("symbols", {}).items()}


class WrapperCodegen:
    """Writes the source of the function that runs a graph's steps, and compiles it in `function`."""

    def __init__(
        self, graph: Graph, steps: Sequence[GraphStep], native: bool, kept: Sequence[Node] = ()
    ) -> None:
        """`native` allows native calls. `kept` are values that outlive the call, besides the outputs."""
        self.steps, self.aliasing, self.symbols = steps, Aliasing(graph), symbols_of(graph)
        self.aliasing.returned.update(kept)
        self.namespace, self.lines = Namespace(), list[str]()
        self._variables: dict[Node, str] = {}
        self._ends: list[int] = []  # The number of lines at the end of each step.
        self._last_uses: dict[str, int] = {}  # For each variable, the last step that names it.
        self._is_native = can_run_natively if native else lambda step: False
        self._natives = [step for step in steps if self._is_native(step)]
        self._read_natively = {base_and_offset(node)[0] for step in self._natives for node in step.inputs}
        self.memory = plan_memory(steps, self.aliasing, self._is_native) if self._natives else MemoryPlan()
        self._runs: NativeRuns
        fetches = [step.frozen for step in steps if isinstance(step, TorchCall) and step.frozen]
        self._frozen = fetches[0] if fetches else FrozenNodes([], [])
        self._frozen_index = {node: index for index, node in enumerate(self._frozen.values)}

    def function(
        self, inputs: Sequence[Node], outputs: object, fallback: GraphFunction | None = None
    ) -> GraphFunction:
        """Generate the function from `inputs` to `outputs`. Call this once for each instance.

        The function calls `fallback` instead if a written input overlaps another, or if a size turns out to
        be 0.
        """
        parameters = [self.define(node) for node in inputs]
        if self._natives:
            from opcost.graph.native import NativeRuns

            self._runs = NativeRuns(self.memory, list(self.symbols), self.namespace, self._frozen.addressed)
        run: list[Region] = []
        for step in self.steps:
            if isinstance(step, Region) and self._is_native(step):
                run.append(step)
                continue
            self.native_run(run)
            run = []
            self.step(step)
            self.end_step()
        self.native_run(run)
        ending = [f"result = {self.literal(outputs)}"]
        prologue = self._prologue(inputs, f"return {self.name(fallback)}({', '.join(parameters)})")
        if self._natives:
            from opcost.backends.cpu.arena import release

            ending.append(f"{self.name(release)}(arena)")
        body = self._with_deletions(set(parameters))
        return self.namespace.function(parameters, [*prologue, *body, *ending, "return result"])

    def end_step(self) -> None:
        """Mark a place at which the variables that no later line names are deleted."""
        self._ends.append(len(self.lines))

    def _with_deletions(self, parameters: set[str]) -> list[str]:
        """Return the lines with a `del` after each variable's last step, so that tensors are freed early."""
        dead: dict[int, list[str]] = defaultdict(list)
        for name, step in self._last_uses.items():
            if step < len(self._ends) and name not in parameters:
                dead[self._ends[step]].append(name)
        body = []
        for count, line in enumerate(self.lines, 1):
            body.append(line)
            if count in dead:
                body.append(f"del {', '.join(dead[count])}")
        return body

    def _prologue(self, inputs: Sequence[Node], give_up: str) -> list[str]:
        """Return the first lines, which read the symbols, check the inputs and take an arena.

        `give_up` is the statement to run if a check fails.
        """
        known = {name: pair for name, pair in self.symbols.items() if pair[0] in self._variables}
        lines = [f"{name} = {self._variables[node]}{code}" for name, (node, code) in known.items()]
        for name, (_, code) in known.items():
            if code in ("", ".item()"):  # Plans are cached by value, and -0.0 equals 0.0.
                lines.append(f"if not {name} and repr({name}) == '-0.0': {give_up}")
        written = [node for node in self.aliasing.written_inputs if node in inputs]
        # Dynamo passes a random number unguarded, in another dtype than it was traced in.
        for node in inputs:
            if node.meta.get("unguarded") and is_tensor(node):
                lines.append(f"{self._variables[node]} = {self.call(require_spec, node, *spec_of(node)[:3])}")
        others = [node for node in inputs if is_tensor(node) and node not in written]
        if written and len(written) + len(others) > 1:
            check = self.call(may_overlap, written, others)
            if self._natives:
                arguments = ", ".join([self.literal(written), self.literal(others), *known])
                check = f"{self.name(OverlapCheck())}({arguments})"
            lines.append(f"if {check}: {give_up}")
        if targets := list(dict.fromkeys(x for step in self._natives for x in written_by(step.nodes[0]))):
            lines.append(f"if not {self.call(start_writing, targets)}: {give_up}")
        if self._natives:
            from opcost.backends.cpu.arena import acquire

            values = ", ".join(name if name in known else "0" for name in self.symbols)
            lines += [
                f"plan = {self.name(self._runs.planner())}({values})",
                f"if plan is None: {give_up}",
                f"arena = {self.name(acquire)}(plan.arena_bytes)",
            ]
        return lines

    def name(self, value: object) -> str:
        """Return the name of the global that holds a value."""
        return self.namespace.name(value)

    def literal(self, value: object) -> str:
        """Return the source for an argument, with a variable in place of each node."""
        return self.namespace.literal(value, self.variable)

    def call(self, function: object, /, *args: object, **kwargs: object) -> str:
        """Return the source of a call of `function`."""
        keywords = [f"**{self.literal(kwargs)}"] if kwargs else []
        return f"{self.name(function)}({', '.join([*map(self.literal, args), *keywords])})"

    def define(self, node: Node) -> str:
        """Return a new variable, which stands for the node from now on."""
        self._variables[node] = f"v{len(self._last_uses)}"
        return self.variable(node)

    def assign(self, nodes: Sequence[Node], code: str) -> None:
        """Emit a line that unpacks the result of `code` into new variables for the nodes."""
        self.lines.append(f"[{', '.join(map(self.define, nodes))}] = {code}")

    def variable(self, node: Node) -> str:
        """Return the variable that holds a node's value.

        Inlined views, tensors in the arena, frozen values and cached `arange`s have none at first, so a line
        is emitted to make one.
        """
        if node in self._variables:
            self._last_uses[self._variables[node]] = len(self._ends)
            return self._variables[node]
        if node.op == "get_attr":
            return self.name(node.meta["constant"])
        base, offset = base_and_offset(node)
        if base in self.memory.slot_of:
            shape, strides, dtype, _ = spec_of(node)
            place = f"plan.values[{self._runs.slot_index(base)}] + {offset * dtype.itemsize}"
            code = (
                f"arena.tensor({self.name(dtype)}, {self.literal(shape)}, {self.literal(strides)}, {place})"
            )
        elif node in self._frozen_index:
            code = f"frozen.values[{self._frozen_index[node]}]"
        elif notes_of(node).on_demand:
            code = self.call(cached_arange, *node.args, **node.kwargs)
        else:
            assert is_inlined_view(node), f"{node} is used before the step that makes it"
            code = (
                f"{self.variable(first_arg(node))}[{node.args[1]}]"
                if is_getitem(node)
                else self._call_code(node)
            )
        self.lines.append(f"{self.define(node)} = {code}")
        return self._variables[node]

    def _call_code(self, node: Node) -> str:
        if is_data(node):
            return f"{self.literal(first_arg(node))}.data"
        return self.call(node.target, *node.args, **node.kwargs)

    def native_run(self, regions: Sequence[Region]) -> None:
        """Emit one native call for the regions, and allocate their outputs outside the arena."""
        for node in (node for region in regions for node in region.outputs):
            if node not in self.memory.slot_of:
                self.lines.append(f"{self.define(node)} = {self.allocation(node)}")
        if regions:
            self.lines.append(self.native_call(regions))
            self.end_step()

    def allocation(self, node: Node) -> str:
        """Return the source that allocates a region's output."""
        return f"plan.allocators[{self._runs.allocator_index(node)}]()"

    def native_call(self, regions: Sequence[Region]) -> str:
        """Return the source of the one native call that runs these regions."""
        from opcost.backends.cpu.entry import sequence_runner

        steps, tensors = self._runs.add(regions)
        operands = ", ".join(["arena.memory", *map(self._native_operand, tensors)])
        addresses = "frozen.addresses_end" if self._frozen.addressed else "0"
        return f"{self.name(sequence_runner())}({steps}, plan.address, {addresses}, {operands})"

    def _native_operand(self, node: Node) -> str:
        """Return the source for a tensor that native code reads, which trusts the traced spec."""
        if _is_unchecked(node):
            return self.call(require_spec, node, *spec_of(node)[:3])
        return self.variable(node)

    def step(self, step: GraphStep) -> None:
        """Emit a step that doesn't run natively."""
        if isinstance(step, TorchCall) and step.frozen:
            self.lines.append(f"frozen = {self._call_code(step.node)}")
        elif isinstance(step, TorchCall):
            self.torch_call(step.node)
        elif step.kind == "product":
            code = self.call(multiply, *arguments_for(step.nodes[0]))
            self.lines.append(f"{self.define(step.nodes[0])} = {code}")
        else:
            self._kernel_call(step)

    def torch_call(self, node: Node) -> None:
        """Emit a call that is left to torch, and give its results their traced strides."""
        if aten_name(node) in _NEED_EAGER_LAYOUT:
            arguments = ", ".join(map(self._with_eager_layout, node.args))
            code = f"{self.name(node.target)}({arguments}, **{self.literal(node.kwargs)})"
        else:
            code = self._call_code(node)
        # Autocast's casts are nodes already, and must not be made a second time.
        is_cast_already = origin_of(node).autocast and not is_opaque(node)
        prefix = f"with {self.call(without_autocast)}: " if is_cast_already else ""
        self.lines.append(f"{prefix}{self.define(node)} = {code}")
        for value in results_of(node):
            code = self._variables[node] + (f"[{value.args[1]}]" if value is not node else "")
            if is_tensor(value) and (value.users or value in self._read_natively) and not _is_unchecked(node):
                if value in self._read_natively:
                    code = f"{self.name(require_spec)}({code}, *{self.literal(spec_of(value)[:3])})"
                else:
                    code = f"{self.name(require_strides)}({code}, *{self.literal(spec_of(value)[:2])})"
            if code != self._variables.get(value):
                self.lines.append(f"{self.define(value)} = {code}")

    def _with_eager_layout(self, argument: object) -> str:
        """Return the source for an argument, with the layout pass's change undone."""
        if isinstance(argument, Node) and (eager := notes_of(argument).eager_spec):
            return self.call(require_strides, argument, *eager.dense()[:2])
        return self.literal(argument)

    def _kernel_call(self, region: Region) -> None:
        """Emit a call of a region's `Kernel`."""
        [group] = region.groups
        found, operands = group.translation, self.literal(group.inputs)

        @lru_cache(maxsize=16)
        def kernel_at(sizes: Sequence[int], numbers: Sequence[float]) -> Kernel:
            return kernel_for(found.program, sizes, tuple(map(float, numbers)), found.source_ops)

        if any(isinstance(size, Symbolic) for size in (*found.sizes, *found.numbers)):
            kernel = self.call(kernel_at, found.sizes, found.numbers)
        else:
            kernel = self.name(kernel_at(found.sizes, found.numbers))
        if region.in_place:
            targets = {
                group.outputs.index(copy.all_input_nodes[1]): first_arg(copy) for copy in region.in_place
            }
            rest = ", ".join(map(self.literal, (targets, self._is_elementwise(region))))
            code = f"{self.name(run_in_place)}({kernel}, {operands}, {rest})"
        else:
            code = f"{kernel}({operands})"
        self.assign(group.outputs, code)

    def _is_elementwise(self, region: Region) -> bool:
        """Return whether a kernel reads its in-place targets only at the element it writes."""
        [group] = region.groups
        program = group.translation.program
        for copy in region.in_place:
            target = without_detaches(first_arg(copy))
            written = program.outputs[group.outputs.index(copy.all_input_nodes[1])]
            for slot, node in zip(program.inputs, group.inputs, strict=True):
                if self.aliasing.base(node) is not target:
                    continue
                if slot.dims != written.dims or without_detaches(node) is not target:
                    return False
            if written.axes != program.axes:
                return False
        return not (program.row or program.reads_elsewhere)


def inputs_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def outputs_of(graph: Graph) -> tuple[Argument, ...]:
    outputs = graph.output_node().args[0]
    assert isinstance(outputs, tuple)
    return outputs


def unfused_function(graph: Graph) -> GraphFunction:
    """Return a function that runs a graph's operators in torch. Call this before any pass has run."""
    steps = [TorchCall(node) for node in graph.nodes if node.op == "call_function" and producer(node) is node]
    writer = WrapperCodegen(graph, steps, native=False)
    writer.aliasing.writes.clear()
    return writer.function(inputs_of(graph), outputs_of(graph))
