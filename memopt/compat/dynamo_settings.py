"""How Dynamo is set up while it traces for memopt, and only then."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

from ..collector import collector_paused
from .checkpoints import checkpoints_as_calls
from .fake import quiet
from .int8 import int8_layers_traced
from .patching import replaced
from .variants import History, sizes_from

tracing = threading.local()


class _IgnoredLogCalls(list[Any]):
    """The user's own, and Hugging Face's `warning_once`, which would split a graph.

    Not a set: torch 2.11 sorts a set to log its settings, and functions do not sort.
    """

    def __init__(self, others: Any = ()) -> None:
        self.others = others

    def __contains__(self, function: object) -> bool:
        once = (getattr(logging.Logger, name, None) for name in ("warning_once", "info_once"))
        return function in self.others or (function is not None and function in once)


@contextlib.contextmanager
def _tensor_hooks_break_graphs() -> Iterator[None]:
    """A traced hook cannot be removed, and runs with the Python values that forward saw."""
    from torch._dynamo import exc, variables

    def refuse(tensor: Any, tx: Any, name: str, hook: Any) -> Any:
        exc.unimplemented(gb_type=f"Tensor.{name}", context="", explanation="", hints=[])

    with replaced(variables.TensorVariable, "_method_register_hook", refuse):
        yield


@contextlib.contextmanager
def _transposes_returned() -> Iterator[None]:
    """torch 2.11 returns a new `weight.T`, whose hooks would miss the use of the graph's own."""
    from torch._dynamo.variables import TensorVariable

    def attribute(tensor: Any, tx: Any, name: str) -> Any:
        result = stock(tensor, tx, name)
        if name in ("T", "mT", "H", "mH", "real", "imag") and type(result) is TensorVariable:
            result.source = None
        return result

    stock: Any = vars(TensorVariable).get("var_getattr")
    with replaced(TensorVariable, "var_getattr", attribute) if stock else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def our_settings(history: History, leave_open: bool) -> Iterator[None]:
    from torch._dynamo import config, convert_frame, guards

    with (
        convert_frame.compile_lock,
        collector_paused(),  # Dynamo collects what it has made, once it is done
        config.patch(
            assume_static_by_default=True,
            specialize_float=True,
            recompile_limit=1 << 16,
            accumulated_recompile_limit=1 << 16,
            skip_nnmodule_hook_guards=False,
            skip_tensor_guards_with_matching_dict_tags=False,
            nested_graph_breaks=False,
            optimize_ddp=False,  # a staged backward overlaps all-reduce already
            ignore_logging_functions=_IgnoredLogCalls(config.ignore_logging_functions),
        ),
        _tensor_hooks_break_graphs(),
        _transposes_returned(),
        # It would flush the processor's caches after each trace, only to log what its guards cost.
        replaced(guards, "profile_guard_manager", lambda *_: 0.0),
        int8_layers_traced(),
        checkpoints_as_calls(),
        quiet("torch._dynamo.variables.tensor"),  # at `.item()` it advises a setting of no use here
        sizes_from(history, leave_open),
    ):
        tracing.active = True
        try:
            with quiet():  # eager reports a bad input
                yield
        finally:
            tracing.active = False
