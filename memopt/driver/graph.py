"""One of Dynamo's graphs. A model without graph breaks has a few for each mode."""

import contextlib
import functools
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import compat
from ..activity import doing, logger
from ..capture.joint import Joint, trace
from ..capture.results import Source
from ..capture.sizes import Given, OpenSizes
from ..collector import collector_paused
from ..compat.symbolic import Translator
from ..errors import Unsupported, first_line
from ..ir import Program, Values, at_hints
from ..rewrite import rewrite
from ..rewrite.defer import defer_outputs
from ..rewrite.dequantised import checkpoint_dequantising
from ..rewrite.lower import lower
from ..terminal import printable

_DEVICE_TYPES = ("cpu", "cuda")
_COPY = torch.ops.aten.copy_.default


class Programs(NamedTuple):
    ours: Program
    eager: Program  # eager's own sequence of operators
    results: tuple[Any, ...]  # the joint's, in the programs' own numbers


class Graph:
    """It holds nothing of any one model, as Dynamo shares it between models of one class."""

    def __init__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        paths: Mapping[int, str],
        whole: bool,
        where: tuple[str, int],
        tokens: Collection[tuple[int, ...]] = (),
    ) -> None:
        self.module, self.whole, self.where = module, whole, where
        # An output that is not yet computed is for the user. Another graph could not take it.
        self.may_defer = whole and bool(paths)
        self.autocast = {
            k: torch.get_autocast_dtype(k) for k in _DEVICE_TYPES if torch.is_autocast_enabled(k)
        }
        self.obstacle: str | None = None  # why it runs eagerly
        self.fault = ""  # the traceback, if that is an error in memopt
        self._programs: Programs | None = None
        self.sizes = OpenSizes(module, examples)
        with self._falling_back(), doing("tracing its operators and their gradients"):
            self.joint: Joint = trace(module, examples, self.sizes, paths)
        # The symbols that had changed when it was captured. Only the model that saw so is told.
        steady = compat.variants.steady_symbols(tokens) if self.sizes.names else ()
        self.changed = {name for name in self.sizes.names if name not in steady}

    @contextlib.contextmanager
    def _falling_back(self) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            self.obstacle = str(error)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            self.obstacle = f"a fault in memopt: {type(error).__name__}: {first_line(error)}"
            self.fault = traceback.format_exc()

    def plainly(self, *inputs: Any) -> Any:
        """Without a plan. Any subclass's `__torch_function__` is in the graph already."""
        with compat.subclasses.without_overrides():
            return self.module(*inputs)

    def eagerly(self, given: Given) -> Any:
        return self.plainly(*self.sizes.joined(*given))

    def rewritten(self, values: Values) -> Programs | None:
        """For these sizes alone. None if it has an obstacle.

        Dynamo discards many graphs, so this waits until one runs.
        """
        if (programs := self._programs) is None and self.obstacle is None:
            with self._falling_back():
                programs = self._lowered(self.sizes.translator(values))
                self._programs = None if values else programs
        return programs

    def left_open(
        self, values: Values, earlier: Sequence[Values], changed: Collection[str]
    ) -> Programs | None:
        """For these sizes, and others too. None if each will need its own."""
        try:
            return self._lowered(self.sizes.translator(values, earlier, changed))
        except Unsupported as error:
            logger.info("each size needs its own plan: %s", printable(error))
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception:
            logger.exception("each size needs its own plan, for a fault in memopt")
        return None

    def _lowered(self, numbers: Translator) -> Programs:
        joint = self.joint
        if joint.device.type not in _DEVICE_TYPES:
            raise Unsupported(f"memopt does not plan for {joint.device.type} devices")
        with doing("fusing operators"), collector_paused():
            ours, eager = rewrite(joint, numbers), lower(joint, numbers, rewrite=False)
            ours = defer_outputs(ours) if self.may_defer else ours
        return Programs(checkpoint_dequantising(ours), eager, at_hints(joint.results, numbers))

    @functools.cached_property
    def _written(self) -> list[int]:
        """The inputs that it writes to. Running statistics are many, and overlap nothing."""
        if self.obstacle is not None:
            return []
        names = self.sizes.tensor_names
        copies = self.joint.module.graph.find_nodes(op="call_function", target=_COPY)
        targets = {node.args[0] for node in copies}
        return [
            index
            for index, node in enumerate(self.joint.inputs)
            if (node in targets or index in self.joint.updates)
            and not ("_buffers_" in names[index] and node.meta["val"].dim() <= 1)
        ]

    def reason_in(self, inputs: Sequence[torch.Tensor]) -> str | None:
        """Why these inputs cannot use its plan, for what Dynamo's guards do not check."""
        if self._written:
            addresses = [x.untyped_storage().data_ptr() for x in inputs]
            if any(addresses[i] and addresses.count(addresses[i]) > 1 for i in self._written):
                return "the graph writes to an input that shares its memory with another"
        offsets = {} if self.obstacle else self.joint.offsets
        if any(inputs[index].storage_offset() != offset for index, offset in offsets.items()):
            return "as_strided is given an offset, and this input starts elsewhere in its storage"
        return None

    def results(
        self,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        sources: Sequence[Any],
    ) -> tuple[Any, ...]:
        """What Dynamo expects back, from the plan's outputs."""
        for index, output in self.joint.updates.items():
            target, value = inputs[index], outputs[output]
            if target.is_leaf and target.requires_grad:  # a weight, behind autograd's back
                target, value = target.data, value.detach()
            target.copy_(value)
        written = (inputs[index] for index in self.joint.versioned)
        torch.autograd.graph.increment_version([x for x in written if not x.is_inference()])
        results: list[Any] = []
        for source in sources:
            if not isinstance(source, Source):
                results.append(source)
                continue
            tensor = (inputs if source.is_input else outputs)[source.position]
            if source.view is not None:
                shape, strides, offset = source.view
                tensor = tensor.detach() if source.detached else tensor
                tensor = tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
            results.append(tensor)
        return tuple(results)
