"""Make the outputs that a program has put off, when someone reads them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .. import compat
from ..ir import Deferral, Form, Storage, Symbols, Values, View, map_views
from ..ir.formulas import formula
from ..kernels import fingerprint
from .plain import plain_execution


class Deferred:
    def __init__(self, deferral: Deferral, symbols: Symbols) -> None:
        self.deferral = deferral
        self._view = formula(symbols, deferral.view)
        calls: Any = tuple(
            op.kind.run(op) if op.form is Form.LOOP else (op.args, op.results[0])
            for op in deferral.ops
        )
        sizes = tuple(tuple(storage.size for storage in op.writes) for op in deferral.ops)
        self._calls = formula(symbols, (calls, sizes))

    def unread(self, outputs: Sequence[torch.Tensor], values: Values) -> torch.Tensor:
        view = self._view(values)
        kept = {storage: outputs[index] for storage, index in self.deferral.kept.items()}
        borrowed = [(kept[s], outputs[index]) for s, index in self.deferral.fingerprints.items()]
        make = functools.partial(self._made, kept, borrowed, values)
        return compat.unread.Unread(make, view.shape, view.strides, view.dtype, view.device)

    def _made(
        self,
        kept: dict[Storage, torch.Tensor],
        borrowed: Sequence[tuple[torch.Tensor, torch.Tensor]],
        values: Values,
    ) -> torch.Tensor:
        if any(fingerprint.reference(weight) != before for weight, before in borrowed):
            raise RuntimeError(
                "These logits are computed when they are first read, but the head's frozen weights "
                "have changed since the call. Clone the logits before changing those"
            )
        memory = {storage: tensor.view(torch.uint8) for storage, tensor in kept.items()}

        def tensor(view: View) -> Any:
            flat = memory[view.storage].view(view.dtype)
            return flat.as_strided(view.shape, view.strides, view.offset)

        view = self._view(values)
        with torch.inference_mode(False), plain_execution(view.device):
            for op, call, sizes in zip(self.deferral.ops, *self._calls(values)):
                for storage, size in zip(op.writes, sizes):
                    memory[storage] = torch.empty(size, dtype=torch.uint8, device=view.device)
                if op.form is Form.LOOP:
                    call[0].reference(*map(tensor, call[1]))
                else:
                    op.kind.run(*map_views(call[0], tensor), **op.kwargs, out=tensor(call[1]))
                memory = {storage: memory[storage] for storage in op.writes}
            return tensor(view)
