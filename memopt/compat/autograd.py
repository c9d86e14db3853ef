"""The autograd engine, its nodes and their hooks."""

import collections
import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

will_execute = torch._C._will_engine_execute_node
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
backward_id = torch._C._current_graph_task_id
nodes_made = torch.autograd._get_sequence_nr
without_autograd = torch._C._AutoDispatchBelowADInplaceOrView
without_autocast = torch._C._DisableAutocast
accumulates_everywhere = torch.autograd._is_checkpoint_valid  # not `grad()`, nor `inputs=`


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def however_backward_ends(callback: Callable[[], None]) -> None:
    """After an exception autograd drops its callbacks, uncalled."""

    def ends() -> None:
        once()

    once = weakref.finalize(ends, callback)
    once.atexit = False
    after_backward(ends)


def accumulator(leaf: torch.Tensor) -> Any:
    """The node that adds to its `.grad`. Hooks on that last only while someone holds it."""
    with torch.inference_mode(False), torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(leaf).node


def hook_accumulated(leaf: Any, hook: Any) -> Any:
    """Like `register_post_accumulate_grad_hook`, but first, and not counted as the user's."""
    hook.is_memopts = True
    handle = leaf.register_post_accumulate_grad_hook(hook)
    _put_newest_first(leaf._post_accumulate_grad_hooks)
    return handle


def _put_newest_first(hooks: dict[int, Any]) -> None:
    for key in list(hooks)[:-1]:  # autograd goes by insertion order, and ignores `move_to_end`
        hooks[key] = hooks.pop(key)


def direct_apply(function: Any) -> Callable[..., Any]:
    """A Function's `apply`, without the search of its arguments for `torch.func`'s tensors."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def note_node_hooks(function: Any) -> None:
    """Make this Function's autograd nodes remember that a hook was registered on them."""
    node_class = function._backward_cls
    for name in ("register_hook", "register_prehook"):

        def register(node: Any, hook: Any, name: str = name) -> Any:
            node.hooked = True
            return getattr(super(node_class, node), name)(hook)

        setattr(node_class, name, register)


def gradient_watcher(tensor: Any) -> Callable[[], bool]:
    """Returns a test of whether a hook or `retain_grad` wants this new tensor's gradient."""
    hooks = tensor._backward_hooks = collections.OrderedDict()  # `register_hook` adds to this
    tensor.grad_fn._register_hook_dict(tensor)
    alive, node = weakref.ref(tensor), weakref.ref(tensor.grad_fn)
    return lambda: (
        bool(hooks) or hasattr(node(), "hooked") or getattr(alive(), "retains_grad", False)
    )


def hook_first(tensor: Any, hook: Callable[..., Any]) -> None:
    """Like `register_hook`, but ahead of the hooks that the tensor has already."""
    tensor.register_hook(hook)
    _put_newest_first(tensor._backward_hooks)


def any_has_gradient_hooks(tensors: Sequence[torch.Tensor]) -> bool:
    hooks = map(operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks"), tensors)
    return any(map(any, hooks)) and any(map(has_gradient_hooks, tensors))


def has_gradient_hooks(tensor: Any) -> bool:
    later = tensor._post_accumulate_grad_hooks
    theirs = later and not all(hasattr(hook, "is_memopts") for hook in later.values())
    return bool(tensor._backward_hooks or theirs)


def node_number(node: Any) -> int:
    """The value that `nodes_made` had when the node was made."""
    return node._sequence_nr()


def running_node() -> int | None:
    """The sequence number of the node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def saved_by(node: Any) -> Iterator[torch.Tensor]:
    """What an autograd node keeps for backward, without unpacking anything."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            with contextlib.suppress(RuntimeError):  # a backward inside forward has freed it
                slots = getattr(node, name)
                for slot in slots if isinstance(slots, tuple) else (slots,):
                    if isinstance(slot.data, torch.Tensor):
                        yield slot.data


def saved_exponent(node: Any) -> Any:
    """Of the autograd node for a power with a number as its exponent; else None."""
    return node._saved_exponent if node.name() == "PowBackward0" else None


def saved_tensor_hooks_active() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
