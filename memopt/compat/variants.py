"""How Dynamo tells the variants of a frame apart, and which sizes it leaves open in them."""

import collections
import contextlib
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from .patching import replaced
from .symbolic import arithmetic_remembered

Locals = Mapping[str, Any]


class History:
    """What one frame of one model has been traced with, in one mode."""

    def __init__(self) -> None:
        self.sizes: Any = None  # Dynamo's record of them
        self.variants = 0  # that were kept
        self.fixed: list[Callable[[Locals], bool]] = []  # the guards of those with no open size
        self.can_be_open = True
        self.tokens: Collection[tuple[int, ...]] = ()  # shapes whose lengths are expected to change


@contextlib.contextmanager
def sizes_from(history: History, leave_open: bool) -> Iterator[None]:
    """With `leave_open`, a tensor whose size has changed before is traced with symbolic sizes."""
    from torch._dynamo import config, pgo
    from torch.fx.experimental import _config as shapes

    def is_open(entry: Any, dim: int) -> bool:
        """All of them, lest each cost a capture when it first changes; or the batch alone."""
        rank = len(entry.size) if isinstance(entry.size, tuple) else 0
        changed = any(has_changed(entry, each) for each in (dim, *range(1, rank)))
        return changed or (rank > 1 and entry.size[:2] in history.tokens)

    has_changed = pgo.FrameStateSizeEntry.is_size_dynamic
    if history.sizes is None:
        history.sizes = collections.defaultdict(pgo.CodeState)
    with (
        config.patch(
            automatic_dynamic_shapes=leave_open,
            automatic_dynamic_local_pgo=False,
            automatic_dynamic_remote_pgo=False,
        ),
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        # torch 2.11's own would guard on the parity of each size that is pooled.
        replaced(torch._meta_registrations, "div_rtn", operator.floordiv),
        # The sizes that we see must not turn another compiler's graphs dynamic.
        replaced(pgo, "_CODE_STATE", history.sizes),
        replaced(pgo.FrameStateSizeEntry, "is_size_dynamic", is_open),
        replaced(pgo.FrameStateSizeEntry, "is_stride_dynamic", lambda entry, dim: False),
        arithmetic_remembered(),
    ):
        yield


def _sources() -> dict[str, Any]:
    """Inside a backend: where in the frame each symbol is read from."""
    symbols = torch._guards.TracingContext.get().fake_mode.shape_env.var_to_sources  # type: ignore[union-attr]
    return {symbol.name: sources[0] for symbol, sources in symbols.items() if sources}


def steady_symbols(tokens: Collection[tuple[int, ...]]) -> frozenset[str]:
    """Inside a backend: the symbols for sizes that are neither seen nor expected to change."""
    from torch._dynamo import pgo
    from torch._dynamo.source import TensorProperty
    from torch._dynamo.symbolic_convert import InstructionTranslator

    seen = pgo.get_code_state()[pgo.CodeId.make(InstructionTranslator.current_tx().f_code)]

    def is_steady(source: Any) -> bool:
        if getattr(source, "prop", None) is not TensorProperty.SIZE:
            return False
        entry = seen.automatic_dynamic.get(source.base.name)
        sizes = entry and entry.size
        if not isinstance(sizes, tuple) or (sizes[:2] in tokens and source.idx == 1):
            return False
        return isinstance(sizes[source.idx], int)

    return frozenset(name for name, source in _sources().items() if is_steady(source))


def _add_guard(make: Callable[[Any], Callable[[Locals], bool]], says: str) -> None:
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def create(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_epilogue_lambda_guard(make(builder), [says], None)

    install_guard(GlobalStateSource().make_guard(create))


def example_input(placeholder: fx.Node) -> torch.Tensor:
    """Inside a backend: the call's own tensor."""
    return placeholder.meta["grapharg"].example


def guard_on(
    symbols: list[str], inputs: list[fx.Node], holds: Callable[[Any, Any], bool], says: str
) -> None:
    """Inside a backend: the graph serves only calls whose sizes and tensors pass a test."""
    from torch._dynamo.guards import _get_closure_vars

    sources = [_sources()[name] for name in symbols], [n.meta["grapharg"].source for n in inputs]
    sizes, tensors = ("".join(f"{each.name}, " for each in group) for group in sources)

    def make(builder: Any) -> Callable[[Locals], bool]:
        scope = {**_get_closure_vars(), "G": builder.scope["G"]}
        read = eval(f"lambda L: (({sizes}), ({tensors}))", scope)

        def guard(values: Locals) -> bool:
            try:
                return holds(*read(values))
            except (RuntimeError, IndexError):  # the guards on sizes may not have run yet
                return False

        return guard

    _add_guard(make, says)


def give_way_to_fixed(history: History) -> None:
    """Inside a backend: Dynamo tries the newest variant first, so this one would take all calls."""

    def passes(matches: Callable[[Locals], bool], values: Locals) -> bool:
        # Guards run with `__torch_function__` turned off, which these would take for a change.
        with torch._C._EnableTorchFunction():  # type: ignore[attr-defined]
            return matches(values)

    def make(builder: Any) -> Callable[[Locals], bool]:
        # One that would serve this call is no longer in Dynamo's cache.
        fixed = [each for each in history.fixed if not passes(each, builder.scope["L"])]
        return lambda values: not any(passes(each, values) for each in fixed)

    _add_guard(make, "no variant with fixed sizes serves the call")
