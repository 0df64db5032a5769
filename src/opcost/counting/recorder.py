"""The dispatch mode that adds up the cost of each operator during a count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from opcost.costs import Cost
from opcost.counting import fused_calls, gradients, meta
from opcost.counting.assumptions import CHOOSERS
from opcost.counting.fused_calls import FusedCall
from opcost.counting.known_values import NOT_RUN, KnownValues
from opcost.counting.least_work import LeastWorkTracker
from opcost.counting.literals import LiteralRecorder
from opcost.counting.memory import MemoryTracker
from opcost.counting.model_tracker import ModelTracker
from opcost.counting.non_operator_calls import NonOperatorCalls, foreign_calls
from opcost.counting.plan import plan_of
from opcost.counting.pricing import Pricer
from opcost.counting.rules import collectives
from opcost.counting.rules.movement import NOTHING, VIEW
from opcost.counting.tally import Tally
from opcost.counting.timeline import MemoryKind
from opcost.lowering.values import dtype_name
from opcost.runtime.call import state_of
from opcost.runtime.observer import Observer
from opcost.runtime.scopes import FusedOperator, Place
from opcost.runtime.shared import SharedContext
from opcost.runtime.tensors import named_tensors, tensors_in
from opcost.torch_private import autograd_graph as graph
from opcost.torch_private import dispatch
from opcost.torch_private.dispatch import Args, Kwargs, Operator, schema_of
from opcost.torch_private.interception import FUSION
from opcost.torch_private.meta_autocast import accepting_meta_as_device_type, autocast_on_meta, release_casts

_IN_BACKWARD = ("backward", "recompute")
_ACCUMULATING = ("aten.detach", "aten.clone", "aten.new_empty_strided", "aten.add", "aten.add_")
# These operators can reveal a gradient, a router or a key-value cache.
_REVEALING = frozenset({*_ACCUMULATING, *CHOOSERS, "aten.gather", "aten.cat"})
_interception = SharedContext(FUSION.active, per_thread=True)
_autocast = SharedContext(autocast_on_meta, per_thread=True)
_meta_device_type = SharedContext(accepting_meta_as_device_type, per_thread=False)


class CostRecorder(Observer):
    """An observer that counts each operator, and tracks the memory of its inputs and results."""

    def __init__(self, model: nn.Module | None, pricer: Pricer, *, steady: bool = False) -> None:
        """Make a recorder. With ``steady``, memory is that of a later step, which has optimizer state."""
        super().__init__(model, on_node=self._note_saved)
        self.pricer = pricer
        self.tally = Tally()
        self.uncounted: Counter[str] = Counter()
        self.memory = MemoryTracker(steady=steady)
        self.values = KnownValues()
        self.non_operators = NonOperatorCalls(self)
        self.plan = plan_of(model)
        self.least = LeastWorkTracker(self.memory, self.plan)
        self.model = ModelTracker(
            model, self.scopes, self.memory, self.values, self.non_operators, self.least.start_step
        )
        self._module = model
        self._cache = meta.MetaCache()
        self._in_backward = False
        self._whole: _CompositeCall | None = None
        self._fused_backward: tuple[FusedOperator, int] | None = None

    @contextmanager
    def recording(self, arguments: Mapping[str, Any], variables: Mapping[str, Any]) -> Iterator[None]:
        """Count the operators that this thread runs inside the block.

        ``arguments`` are the model's arguments by name, and ``variables`` the globals and closure variables
        that its code uses.
        """
        with dispatch.unobserved():
            self.model.start(arguments, variables)
        names = [*fused_calls.FUSED, *fused_calls.WHOLE, *self.pricer.users_rules]
        overloads = (op for name in names for op in dispatch.overloads_of(name))
        composites = [op for op in overloads if schema_of(op).is_composite]
        models = [m for m in (self._module, *variables.values()) if isinstance(m, nn.Module)]
        meta_models = [model for model in models if any(tensor.is_meta for tensor in state_of(model))]
        with ExitStack() as stack:
            stack.enter_context(self.plan.cluster())
            stack.callback(self.memory.stop)
            stack.callback(setattr, self.scopes, "listener", None)
            self.scopes.listener = self.model
            stack.enter_context(FUSION.handling(composites, _run_as_one))
            stack.enter_context(_interception.held())
            stack.enter_context(foreign_calls.held())
            stack.enter_context(self.values.visible_to_rules())
            if meta_models or any(tensor.is_meta for _, tensor in named_tensors((arguments, variables))):
                stack.enter_context(_meta_device_type.held())
                stack.enter_context(self.model.assuming_inputs_of(meta_models))
                start_autocast = partial(stack.enter_context, _autocast.held())
                stack.enter_context(LiteralRecorder(self.values.learn, on_autocast=start_autocast))
            with self.observing():
                yield

    def observe(self, place: Place, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> Any:
        """Run one operator, add its cost to the tally, and update the tracked memory."""
        schema, rule = schema_of(op), self.pricer.rule_for(op)
        if schema.is_composite and self._whole is None and (rule is None or rule.is_builtin):
            # inference_mode skips autograd, where these are usually taken apart.
            kernel = dispatch.composite_kernel(op, inputs)
            if kernel is not None:
                return self.run_parts(op, kernel, args, kwargs)
        if self._in_backward != (place.phase in _IN_BACKWARD) or place.fused or self._fused_backward:
            self._track_backward(place)
        if place.phase != self.memory.phase:
            self._enter_phase(place)
        if self._module is None:
            self.model.track_parameters(inputs)
        cost: Cost | None
        if rule is VIEW:
            out, cost = op(*args, **kwargs), NOTHING
        else:
            # The cost of a fused operator's part is discarded, so a cached cost will always do.
            is_part = place.fused is not None or self._whole is not None
            by_shape = rule is not None and (rule.by_shape or (rule.is_builtin and is_part))
            out, cost = self._run(op, args, kwargs, inputs, by_shape=by_shape)
        if self._whole is not None:
            self._whole.note(cost)
        elif place.fused is None:
            self.record(place, schema.name, cost, inputs)
        if not schema.name.startswith("aten."):
            self._track_ranks(place, op, args, kwargs)
        if place.fused is None and not (self._whole is not None and self._whole.hides_memory):
            results = () if rule is VIEW else tensors_in(out)
            self._track_memory(place, schema.name, inputs, results)
            if cost is not None and cost is not NOTHING:
                self.least.note((place.phase, place.module, schema.name), cost, inputs, results)
            if schema.name in _REVEALING:
                self._track_model(place, schema.name, inputs, out)
        if self.non_operators.function is not None:
            self.non_operators.function.see(schema, args, kwargs, inputs, out)
        return out

    def record(
        self, place: Place, name: str, cost: Cost | None, operands: Sequence[Tensor | FusedOperator] = ()
    ) -> None:
        """Add a call to the tally, or to `uncounted` if it has no cost. ``operands`` give its MACs' dtype."""
        if self.non_operators.is_hiding:
            return
        if cost is None:
            self.uncounted[name] += 1
        else:
            dtype = _product_dtype(name, operands) if cost.macs else ""
            self.tally.add(place.phase, place.module, name, cost, dtype)

    def left_range(self) -> None:
        self.memory.expect_shrinking()  # FSDP frees gathered weights inside its ranges, with no operator.
        if not self.scopes.is_in_optimizer:
            self.memory.finish_step()

    def takes_whole(self, op: Operator, args: Args) -> bool:
        """Return whether a composite operator's forward pass is priced by its own rule, not by its parts."""
        rule = self.pricer.rule_for(op)
        if rule is not None and not rule.is_builtin:
            return True
        is_listed = schema_of(op).name in fused_calls.WHOLE
        return is_listed and not (args[0].requires_grad and torch.is_grad_enabled())

    @contextmanager
    def counting_whole(
        self, op: Operator, args: Args, kwargs: Kwargs, *, fused: bool
    ) -> Iterator[_CompositeCall]:
        """Count one call of ``op`` in place of the operators that run inside the block.

        The caller sets ``out`` and ``saved`` on the yielded object. With ``fused``, the parts' memory is
        hidden too.
        """
        if self._whole is not None:
            yield _CompositeCall(op, fused)
            return
        inputs = tensors_in(*args, *kwargs.values())
        place = self.scopes.locate(inputs)
        self._track_backward(place)
        if place.phase != self.memory.phase:
            self._enter_phase(place)
        whole = self._whole = _CompositeCall(op, fused)
        name = schema_of(op).name
        cost = None
        notes = dict(self.values.notes)
        try:
            yield whole
        finally:
            self._whole = None
            if fused:  # What its parts had to assume is discarded with their costs.
                self.values.notes = notes
            is_done = whole.out is not None
            is_counted = is_done
            # Recomputation may stop half way, and a selective checkpoint may answer from its cache.
            if place.phase == "recompute":
                is_counted = whole.ran and (fused or is_done)
            if is_counted:
                cost = self._price_whole(op, args, kwargs, whole.out)
                self.record(place, name, cost, tensors_in(whole.out) if fused and is_done else inputs)
        self._track_memory(place, name, inputs, tensors_in(whole.out, *whole.saved))
        if fused and cost is not None:
            self.least.note((place.phase, place.module, name), cost, inputs, tensors_in(whole.out))
        if place.phase == "forward":
            self.memory.save(whole.saved)

    def _run(
        self, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor], *, by_shape: bool
    ) -> tuple[Any, Cost | None]:
        """Run and price an operator. With ``by_shape``, a call on meta tensors may come from the cache."""
        if not meta.is_involved(inputs, kwargs):
            out = meta.run(op, args, kwargs, inputs)
            return out, self.pricer.price(op, args, kwargs, out)
        release_casts()
        if (out := self.values.run_on_values(op, args, kwargs, inputs)) is not NOT_RUN:
            return out, self.pricer.price(op, args, kwargs, out)
        # A mode beneath us has to see the operator itself.
        may_replay = by_shape and not dispatch.any_active_mode() and not gradients.is_running()
        key = self._cache.key(op, args, kwargs) if may_replay else None
        if key is not None and (known := self._cache.replay(key, inputs)) is not None:
            out, cost = known
        else:
            out = meta.run(op, args, kwargs, inputs)
            cost = self.pricer.price(op, args, kwargs, out)
            if key is not None and key == self._cache.key(op, args, kwargs):  # No input was reshaped.
                self._cache.store(key, inputs, out, cost)
        self.values.record(op, args, kwargs, inputs, out)
        return out, cost

    def _price_whole(self, op: Operator, args: Args, kwargs: Kwargs, out: Any) -> Cost | None:
        if out is None:  # Recomputation stopped inside it.
            with dispatch.unobserved(), torch.no_grad():
                out = op(*map(meta.on_meta, args), **kwargs)
        return self.pricer.price(op, args, kwargs, out)

    def _track_ranks(self, place: Place, op: Operator, args: Args, kwargs: Kwargs) -> None:
        """Record a collective's traffic, and label the buffers that FSDP uses."""
        schema = schema_of(op)
        with dispatch.unobserved():
            if kind := collectives.KINDS.get(schema.name):
                transfer = collectives.transfer(kind, schema.bind(args, kwargs))
                self.tally.add_transfer(place.phase, place.module, transfer)
            elif schema.name == collectives.GATHERED_WEIGHTS:
                self.memory.label(kwargs["out"], MemoryKind.WEIGHTS)
            if schema.name.startswith("fsdp."):
                self.memory.mark_weight_sized(tensors_in(*args, *kwargs.values()))

    def _enter_phase(self, place: Place) -> None:
        if place.phase == "optimizer":
            self.model.label_gradients()
        self.memory.phase = place.phase

    def _track_model(self, place: Place, name: str, inputs: list[Tensor], out: Any) -> None:
        """Label an operator's result as a gradient or a cache, or record it as a router's choice."""
        if place.phase == "backward":
            if name in _ACCUMULATING and isinstance(graph.leaf_of(graph.running_node()), nn.Parameter):
                self.memory.label([out], MemoryKind.GRADIENTS)
        elif name in CHOOSERS and place.phase == "forward":
            for indices in tensors_in(out)[CHOOSERS[name] :]:
                self.model.note_choice(place.module, inputs[0], indices)
        elif name == "aten.cat" and inputs and id(inputs[0]) in self.model.replaceable:
            self.memory.label([out], MemoryKind.CACHE)
            self.memory.release(inputs[0])

    def _track_backward(self, place: Place) -> None:
        """Notice the start of a backward pass, and price a fused operator when the pass enters its parts."""
        in_backward = place.phase in _IN_BACKWARD
        if in_backward and not self._in_backward:
            self.memory.start_backward()
        self._in_backward = in_backward
        now = None if place.fused is None else (place.fused, graph.backward_id())
        if now == self._fused_backward or place.phase == "recompute":
            return
        if self._fused_backward is not None:
            self._fused_backward[0].release()
        self._fused_backward = now
        if place.fused is not None:
            cost, gradient_bytes = place.fused.backward()
            self.memory.sample(gradient_bytes)
            self.record(place, f"{place.fused.name}_backward", cost, [place.fused])

    def _track_memory(self, place: Place, op: str, inputs: list[Tensor], results: Sequence[Tensor]) -> None:
        checkpoint = graph.checkpoint_region() if place.phase == "forward" else None
        self.memory.add(place.module, op, inputs, results, checkpoint)
        if checkpoint is not None:  # A checkpoint saves the tensors from outside it, to run again.
            self.memory.save(inputs, unless_made_in=checkpoint)

    def _note_saved(self, node: graph.AutogradNode) -> None:
        """Count the tensors that a new autograd node has saved, unless a backward pass made the node."""
        is_forward = not self._in_backward or graph.backward_id() == graph.NO_BACKWARD
        if is_forward and (saved := graph.saved_tensors(node)):
            self.memory.save(saved)


def _product_dtype(name: str, operands: Sequence[Tensor | FusedOperator]) -> str:
    """Name the dtype in which an operator multiplies. One that quantises float inputs multiplies in int8."""
    if "int8_mixed" in name or (name.startswith("quantized.") and name.endswith("_dynamic")):
        return "int8"
    return dtype_name(operands[0].dtype) if operands else ""


class _CompositeCall:
    """The state of a composite operator's call while it is being counted as one operator."""

    def __init__(self, op: Operator, hides_memory: bool) -> None:
        self.hides_memory = hides_memory
        self.ran = False  # Whether its main work reached the recorder.
        self.out: Any = None
        self.saved: list[Tensor] = []
        self._only_products = schema_of(op).name == fused_calls.ATTENTION

    def note(self, part: Cost | None) -> None:
        """Set `ran` if a part with this cost is the operator's main work, and not just a copy or a view."""
        if part is None or part.macs or (not self._only_products and (part.ops or part.special)):
            self.ran = True


def _run_as_one(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Run an intercepted composite operator, and have each of this thread's counters count it as one."""
    recorders = [mode for mode in dispatch.active_modes() if isinstance(mode, CostRecorder)]
    fused = bool(recorders) and fused_calls.is_fused(op, args)
    with ExitStack() as stack:
        wholes = [
            stack.enter_context(recorder.counting_whole(op, args, kwargs, fused=fused))
            for recorder in recorders
            if fused or recorder.takes_whole(op, args)
        ]
        saved: list[Tensor] = []
        if fused:
            call = FusedCall(op, args)
            isolated = call.isolated(args)
            for recorder in recorders:
                stack.enter_context(recorder.scopes.fusing(call))
            out = call.run(isolated, kwargs)
            with dispatch.unobserved():
                saved = call.prepare_backward(isolated, kwargs, out)
        else:
            out = op(*args, **kwargs)
        for whole in wholes:
            whole.out, whole.saved = out, saved
    return out
