"""Keep what other code makes off the card, such as an unknown optimizer's state.

That code runs as it is, and reads and writes the host's memory over the link. Its results are made
on the card, and the oldest are moved to the host when they fill their room. Large ones are written
to the host at once.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import compat
from . import blocks
from .jobs import Job
from .residence import move

_SMALLEST = 64 << 10
# How operators with no real `out=` fill a result, given their first argument.
_FILLS: dict[str, Callable[[torch.Tensor, torch.Tensor], Any]] = {
    "clone": torch.Tensor.copy_,
    "_to_copy": torch.Tensor.copy_,
    "zeros_like": lambda result, _: result.zero_(),
    "empty_like": lambda *_: None,
}


class Spilling(compat.optimizers.Mode):
    def __init__(self, job: Job, room: int, applies: Any = lambda: True) -> None:
        """With no `room`, empty tensors are made on the host at once, as C++ may hold them."""
        super().__init__()
        self.job, self.device, self.room, self.applies = job, job.device, room, applies
        self._views = weakref.WeakKeyDictionary[torch.UntypedStorage, list[Any]]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.applies():
            return op(*args, **kwargs)
        if not self.room:
            return self._empty_on_host(op, args, kwargs)
        name = op.overloadpacket.__name__
        makes_a_list = name.startswith("_foreach_") and not name.endswith("_")
        if makes_a_list and "out" not in kwargs and len(args[0]) > 1:
            ones = (_at(args, index) for index in range(len(args[0])))
            return [self._call(op, each, kwargs)[0] for each in ones]
        return self._call(op, args, kwargs)

    def _empty_on_host(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is torch.ops.aten.empty.memory_format and kwargs.get("device") == self.device:
            like = op(*args, **kwargs | {"device": "meta"})
            if like.nbytes >= _SMALLEST:
                return blocks.empty_like(like, self.device)
        return op(*args, **kwargs)

    def _call(self, op: Any, args: Any, kwargs: Any) -> Any:
        given = {id(each) for each in compat.tensors.leaves((args, kwargs))}
        homes = {each.untyped_storage() for each in self._ours((args, kwargs))}
        self._spill(homes)
        with self.job.limited():
            if (home := self._made_on_host(op, args, kwargs)) is not None:
                return home
            result = op(*args, **kwargs)
        for each in self._ours(result):
            memory = each.untyped_storage()
            if id(each) not in given and (memory in self._views or memory not in homes):
                self._views.setdefault(memory, []).append(weakref.ref(each))
        return result

    def _made_on_host(self, op: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
        """The operator's result, if that is large and can be written where we choose."""
        name, given = op.overloadpacket.__name__, compat.tensors.tensor_leaves(args)
        has_out = torch.Tag.pointwise in op.tags or name in ("cat", "stack")
        makes = (name in _FILLS or has_out) and not name.endswith("_") and "out" not in kwargs
        if not makes or 16 * sum(each.numel() for each in given) < self.room:
            return None
        device = kwargs.get("device") or max(given, key=torch.Tensor.dim).device
        here = device.type == self.device.type and device.index in (None, self.device.index)
        if not (here and all(map(compat.tensors.is_plain, given))):
            return None
        hollow = compat.tensors.map_tensors(_hollow, args)
        like = op(*hollow, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if not isinstance(like, torch.Tensor) or 2 * like.nbytes < self.room:
            return None
        home = blocks.empty_like(like, self.device)
        if name in _FILLS:
            _FILLS[name](home, args[0])
        else:
            op.overloadpacket(*args, **kwargs, out=home)
        return home

    def _ours(self, value: Any) -> list[torch.Tensor]:
        tensors = (each for each in compat.tensors.leaves(value) if isinstance(each, torch.Tensor))
        plain = (each for each in tensors if compat.tensors.is_plain(each))
        here = (each for each in plain if each.device == self.device and not blocks.on_host(each))
        return [each for each in here if each.untyped_storage().nbytes() >= _SMALLEST]

    def _spill(self, in_use: set[torch.UntypedStorage]) -> None:
        excess = sum(memory.nbytes() for memory in self._views) - self.room
        for memory in list(self._views) if excess > 0 else ():
            views = [each for ref in self._views[memory] if (each := ref()) is not None]
            if excess > 0 and memory not in in_use:
                views += self._weights_in(memory)
                if views and move(views, to_host=True):
                    excess -= memory.nbytes()

    def _weights_in(self, memory: torch.UntypedStorage) -> list[torch.Tensor]:
        """`weight.data = result` is no operator."""
        if compat.memory.viewers(memory) == sum(ref() is not None for ref in self._views[memory]):
            return []
        return [each for each in self.job.residence.weights if each.untyped_storage() is memory]


def _hollow(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _at(args: Any, index: int) -> list[Any]:
    """The arguments of a `_foreach_` operator, for one tensor. Its scalars may come in a vector."""
    listed = (isinstance(a, list) or (isinstance(a, torch.Tensor) and a.dim()) for a in args)
    return [arg[index : index + 1] if is_list else arg for arg, is_list in zip(args, listed)]
