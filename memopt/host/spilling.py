"""Keep what other code makes off the card, such as an unknown optimizer's state.

That code runs as it is, and reads and writes the host's memory over the link. Its results are made
on the card, and the oldest are moved to the host when they fill their room.
"""

import weakref
from typing import Any

import torch

from .. import compat
from . import blocks
from .residence import move

_SMALLEST = 64 << 10


class Spilling(compat.optimizers.Mode):
    def __init__(self, device: torch.device, room: int, applies: Any = lambda: True) -> None:
        """With no `room`, empty tensors are made on the host at once, as C++ may hold them."""
        super().__init__()
        self.device, self.room, self.applies = device, room, applies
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
        result = op(*args, **kwargs)
        for each in self._ours(result):
            memory = each.untyped_storage()
            if id(each) not in given and (memory in self._views or memory not in homes):
                self._views.setdefault(memory, []).append(weakref.ref(each))
        return result

    def _ours(self, value: Any) -> list[torch.Tensor]:
        tensors = (each for each in compat.tensors.leaves(value) if isinstance(each, torch.Tensor))
        plain = (each for each in tensors if compat.tensors.is_plain(each))
        here = (each for each in plain if each.device == self.device and not blocks.on_host(each))
        return [each for each in here if each.untyped_storage().nbytes() >= _SMALLEST]

    def _spill(self, in_use: set[torch.UntypedStorage]) -> None:
        excess = sum(memory.nbytes() for memory in self._views) - self.room
        for memory in list(self._views) if excess > 0 else ():
            views = [each for ref in self._views[memory] if (each := ref()) is not None]
            if excess > 0 and views and memory not in in_use and move(views, to_host=True):
                excess -= memory.nbytes()


def _at(args: Any, index: int) -> list[Any]:
    """The arguments of a `_foreach_` operator, for one tensor. Its scalars may come in a vector."""
    listed = (isinstance(a, list) or (isinstance(a, torch.Tensor) and a.dim()) for a in args)
    return [arg[index : index + 1] if is_list else arg for arg, is_list in zip(args, listed)]
