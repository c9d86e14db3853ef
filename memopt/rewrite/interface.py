"""Where a program meets its caller: what it gives out, and the inputs that it changes."""

import dataclasses
from collections import Counter

import torch
from torch import fx

from ..capture.joint import Joint
from ..errors import Unsupported
from ..ir import Storage, View, views
from ..ir import strides as layouts
from ..ops.base.builder import Builder
from ..ops.housekeeping import COUNT_UP, OLD_VALUE
from .phases import Phases, root


class Interface:
    def __init__(self, b: Builder, joint: Joint, phases: Phases, rewrite: bool) -> None:
        self.b, self.joint, self.phases, self.rewrite = b, joint, phases, rewrite
        self.claimed: set[Storage] = set()  # no further result may be given out in these
        self.stands_for: dict[Storage, Storage] = {}  # of outputs, in eager

    def protect_mutated_inputs(self) -> None:
        """Copy the old value of an input that is needed after the new one is written."""
        late = self.phases.read_in_backward | {root(node) for node in self.joint.outputs}
        late |= {root(node.all_input_nodes[-1]) for node in self.phases.mutations}
        mutated = [root(node.all_input_nodes[0]) for node in self.phases.mutations]
        self.before_mutation = {node: self.b.values[node] for node in mutated}
        for node in mutated + [self.joint.inputs[index] for index in self.joint.updates]:
            if node in late:
                view = self.b.values[node]
                self.b.values[node] = self.b.like(view)
                self.b.call(OLD_VALUE, (view,), self.b.values[node])

    def mutate(self) -> None:
        b, counters = self.b, []
        b.name = "update"
        for node in self.phases.mutations:
            target, source = node.all_input_nodes[0], node.all_input_nodes[-1]
            if target not in self.before_mutation:
                raise Unsupported("the graph writes to part of an input")
            old = self.before_mutation[target]
            storage = Storage(f"new_{old.storage.name}", 0, old.device, replaces=old.storage)
            new = dataclasses.replace(old, storage=storage)
            b.origin = self.joint.origins[source]
            counts = source.target is torch.ops.aten.add.Tensor and source.args == (target, 1)
            if counts and not source.kwargs and not old.dtype.is_floating_point:
                counters.append((old, new))
            else:
                b.copy(self.b.values[source], new)
        if counters:  # batch norm's, all in one launch
            writes = tuple(new.storage for _, new in counters)
            olds = [old for old, _ in counters]
            b.emit(COUNT_UP, olds, (), writes=writes)

    def outputs(self) -> list[View]:
        """Those that share memory in eager are views of one tensor, in eager's layout."""
        sharers = Counter(map(root, (*self.joint.outputs, *self.joint.inputs)))
        homes: dict[fx.Node, View] = {}
        outputs = []
        for node in self.joint.outputs:
            base = root(node)
            if sharers[base] == 1 or not self.rewrite:
                outputs.append(self.own(self.b.values[node], node, share=True))
                continue
            whole, traced, fake = self.b.traced(base), self.b.traced(node), node.meta["val"]
            if base not in homes:
                homes[base] = self.own(self.b.values[base], base, share=True)
            moved = not layouts.same_layout(whole.shape, homes[base].strides, whole.strides)
            if moved or traced.dtype != whole.dtype or fake.is_conj() or fake.is_neg():
                raise Unsupported("the graph returns a tensor that reinterprets another's memory")
            shift = self.b.offset_from(node, base)
            outputs.append(views.restride(homes[base], traced.shape, traced.strides, shift))
        return outputs

    def own(self, view: View, node: fx.Node, share: bool = False) -> View:
        """A tensor for the caller to keep: in eager's layout, and in memory of its own."""
        b, strides = self.b, self.b.traced(node).strides
        if not self.rewrite:
            return view
        # Rules drop copies, but results that eager keeps apart must not share memory.
        home = b.traced(node).storage
        if share and self.stands_for.setdefault(view.storage, home) is not home:
            view = b.copy(view, b.like(view))
        as_traced = share and layouts.same_layout(view.shape, view.strides, strides)
        if as_traced and (view.storage not in b.inputs or self._is_input(home)):
            return views.restride(view, view.shape, strides)
        strides = layouts.dense_like(view.shape, strides)
        whole = view.nbytes == view.storage.size
        free = view.storage not in self.claimed and view.storage not in b.inputs
        if not (whole and free and layouts.same_layout(view.shape, view.strides, strides)):
            view = b.copy(view, b.new(view.shape, view.dtype, strides, view.device))
        self.claimed.add(view.storage)
        return views.restride(view, view.shape, strides)

    def _is_input(self, home: Storage) -> bool:
        return any(self.b.traced(node).storage is home for node in self.joint.inputs)
