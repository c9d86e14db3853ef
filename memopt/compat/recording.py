"""Inside AOTAutograd's trace: record operators in a second graph, and add nodes to the first.

Traced code sees functional tensors. Each wraps a fake one, which is what a graph's node stands for,
and wraps another once it has been written to.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import proxy_tensor
from torch.utils._mode_utils import no_dispatch

from .symbolic import NUMBERS

# These give nothing, and change nothing.
CHECKS = (torch._C._log_api_usage_once, torch._check, torch._assert, torch._assert_async)
Storages = dict[torch.UntypedStorage, torch.UntypedStorage]


def wrapped(fake: torch.Tensor) -> torch.Tensor:
    return FunctionalTensor.to_functional(fake)


def unwrapped(tensor: Any) -> Any:
    """The fake tensor with this one's present value. None unless it is strides and memory alone."""
    if type(tensor) is not FunctionalTensor:
        return None
    fake = tensor.from_functional()
    plain = type(fake) is FakeTensor and fake.layout == torch.strided and fake.constant is None
    return (
        fake if plain and not (fake.is_conj() or fake.is_neg() or fake._is_zerotensor()) else None
    )


def expression(size: Any) -> Hashable:
    """A size in a form that can be compared without adding a guard."""
    return size.node.expr if isinstance(size, NUMBERS) else size


def twin(fake: Any, storages: Storages) -> torch.Tensor:
    """A fake tensor like this one, in the storage that `storages` has, or gets, for its own."""
    home = fake.untyped_storage()
    with no_dispatch(), torch._C._DisablePythonDispatcher(), torch._C.DisableTorchFunction():
        if home not in storages:
            whole = torch.empty(home.nbytes(), dtype=torch.uint8, device="meta")
            storages[home] = whole.untyped_storage()
        # Given the true shape, `set_` would compare sizes, and add guards.
        empty = torch.empty(0, dtype=fake.dtype, device="meta").set_(storages[home], 0, (0,), (1,))
        meta = empty.as_strided(fake.shape, fake.stride(), fake.storage_offset())
        return FakeTensor(fake.fake_mode, meta, fake.fake_device)


def is_recording() -> bool:
    """False in AOTAutograd's first run of a function, which only looks at inputs and results."""
    return proxy_tensor.get_proxy_mode() is not None


def not_recording() -> contextlib.AbstractContextManager[Any]:
    return proxy_tensor.disable_proxy_modes_tracing()


def node_of(fake: torch.Tensor) -> fx.Node:
    """In the graph that is being recorded."""
    mode: Any = proxy_tensor.get_proxy_mode()
    return proxy_tensor.get_proxy_slot(fake, mode.tracer).proxy.node


def record(target: Callable[..., Any], inputs: Sequence[Any], results: Sequence[Any]) -> fx.Node:
    """Add a call that takes and gives fake tensors. A `getitem` follows for each result."""
    tracer = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    proxy = tracer.proxy(tracer.graph.call_function(target, tuple(map(node_of, inputs))))
    proxy_tensor.track_tensor_tree(list(results), proxy, constant=None, tracer=tracer)
    return proxy.node


class Recorder:
    """A graph that operators go to in place of the traced one, whenever it is `active`."""

    def __init__(self) -> None:
        self.graph, self.constants = fx.Graph(), torch.nn.Module()
        self._tracer = tracer = proxy_tensor.PythonKeyTracer()
        tracer.root, tracer.graph, tracer.tensor_attrs = self.constants, self.graph, {}
        self._mode = proxy_tensor.ProxyTorchDispatchMode(tracer, "real")

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with not_recording(), self._mode:
            yield

    def placeholder(self, value: Any) -> fx.Node:
        """For a fake tensor, or a symbolic size."""
        proxy = self._tracer.create_proxy("placeholder", "given", (), {})
        proxy_tensor.track_tensor_tree(value, proxy, constant=None, tracer=self._tracer)
        return proxy.node


def take_tensor_hooks(tensor: torch.Tensor) -> int:
    """Remove the hooks on a tensor's gradient, and return how many there were."""
    return _emptied(tensor._backward_hooks or {})


def take_node_hooks(node: Any) -> int:
    """The same for the hooks that run after an autograd node."""
    return _emptied(node.register_hook(print).hooks_dict_ref()) - 1


def _emptied(hooks: dict[Any, Any]) -> int:
    count = len(hooks)
    hooks.clear()
    return count
