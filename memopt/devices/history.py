"""An `ExternalOp`'s forward calls, and which of them a backward belongs to.

A call is known by the values of its inputs, since a framework moves arrays and reuses their memory.
Only calls on equal values are told apart by their arrays.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import module_state
from ..kernels import fingerprint
from .probe import Signature, signature_of

REMEMBERED_CALLS = 64
# In training these update their buffers, but do not read them.
_NORMS = {
    nn.SyncBatchNorm,
    *(getattr(nn, f"{kind}Norm{n}d") for kind in ("Batch", "Instance") for n in (1, 2, 3)),
}


class Setting(NamedTuple):
    """What steers a call, apart from its tensors and its random numbers."""

    attributes: module_state.Attributes
    autocast: torch.dtype | None
    unread_buffers: frozenset[str]

    @staticmethod
    def of(model: nn.Module, device: torch.device) -> "Setting":
        casts = torch.is_autocast_enabled(device.type)
        norms = [(path, m) for path, m in model.named_modules() if type(m) in _NORMS and m.training]
        return Setting(
            module_state.plain_attributes(model),
            torch.get_autocast_dtype(device.type) if casts else None,
            frozenset(name for path, norm in norms for name, _ in norm.named_buffers(path)),
        )


class Addresses:
    """Where a call's arguments lay. Once an array is freed, another may take its address."""

    def __init__(self, arrays: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        given = [(array, x) for array, x in zip(arrays, tensors) if array is not None]
        self._addresses = [x.data_ptr() for _, x in given]
        self._owners = [weakref.ref(a) for a, _ in given if type(a).__weakrefoffset__]

    def are_same(self, others: "Addresses") -> bool:
        alive = all(owner() is not None for owner in self._owners)
        return alive and self._addresses == others._addresses


@dataclass(eq=False, repr=False)
class Call:
    """What a forward started from. `ExternalOp.forward` returns it, for `backward(call=...)`."""

    module: nn.Module
    signature: Signature
    values: torch.Tensor  # the inputs' fingerprints
    addresses: Addresses
    setting: Setting
    # Calls share this with those around them, and it is filled just before the buffers change.
    snapshot: dict[str, torch.Tensor]
    drawn: module_state.RandomStates = field(default_factory=dict)
    answered: bool = False  # by a backward

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """The buffers that have changed since, as the call read them."""
        unread = self.setting.unread_buffers
        return {name: x for name, x in self.snapshot.items() if name not in unread}

    def runs_like(self, other: "Call") -> bool:
        ours, theirs = self.buffers, other.buffers
        alike = (self.setting, self.drawn) == (other.setting, other.drawn)
        return alike and ours.keys() == theirs.keys() and same_values(ours, theirs)


def same_values(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> bool:
    return all(name in theirs and x.equal(theirs[name].to(x.device)) for name, x in ours.items())


def fingerprints(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One integer for each, on their device, so that the host need not wait."""
    dense = (x.detach().resolve_conj().resolve_neg().contiguous() for x in tensors)
    return torch.stack([fingerprint.reference(x.as_strided((x.numel(),), (1,))) for x in dense])


def find(
    calls: Sequence[Call], inputs: Sequence[torch.Tensor], addresses: Addresses, now: Setting
) -> Call | None:
    """The forward on these inputs. None if there is none, or if all would run as now."""
    signature = signature_of(inputs)
    calls = [call for call in calls if call.signature == signature]
    if not any(call.drawn or call.buffers or call.setting != now for call in calls):
        return None  # without waiting for the GPU
    values = fingerprints(inputs)
    equal = (torch.stack([call.values.to(values.device) for call in calls]) == values).all(1)
    calls = [call for call, matches in zip(calls, equal.tolist()) if matches]
    if not calls:
        return None
    if same := [call for call in calls if call.addresses.are_same(addresses)]:
        # A second backward may be for the last call again, or for an earlier one.
        earlier = [call for call in same if not call.answered] if same[-1].answered else []
        *rivals, chosen = *earlier, same[-1]
    else:
        *rivals, chosen = [call for call in calls if not call.answered] or calls
    if not all(map(chosen.runs_like, rivals)):
        raise ValueError(
            f"{len(rivals) + 1} forward calls had these input values, with different random "
            "numbers or state, and this backward could be for any. Pass call=, as returned by "
            "the one that it is for."
        )
    return chosen
