"""Which Python frames Dynamo traces for one model, and why the others run eagerly."""

from collections import Counter
from collections.abc import Hashable
from types import CodeType

import torch
from torch import nn

from ..compat.dynamo import Obstacle, Verdict
from .call import current, user_line

VARIANT_LIMIT = 32  # shapes and modes that are planned, with gradients and again without
_VARIANTS_IN_A_CALL = 128  # of one frame; the layers of DenseNet-201 have 98 shapes
LIMIT_REACHED = (
    f"the limit of {VARIANT_LIMIT} planned variants is reached. Pad inputs to fewer shapes, and "
    "keep Python numbers that change between calls in tensors"
)
_FREE = (nn.Identity, nn.Flatten, nn.Unflatten)


class Frames:
    def __init__(self, entry: CodeType) -> None:
        self.entry = entry
        self.calls_traced: Counter[tuple[CodeType, bool]] = Counter()
        # By signature, so that one odd input does not cost the others their plans.
        self.skipped: dict[tuple[CodeType, Hashable], Obstacle] = {}

    def before(self, code: CodeType) -> Verdict:
        call = current()
        if (obstacle := self.skipped.get((code, call.signature))) is not None:
            self._note(code, obstacle)
            return Verdict.RUN
        # After a graph break one frame may serve many layers, so count calls and not variants.
        key = code, torch.is_grad_enabled()
        if key not in call.traced:
            if self.calls_traced[key] >= VARIANT_LIMIT:
                return self._refuse()
            self.calls_traced[key] += 1
        elif call.traced[key] >= _VARIANTS_IN_A_CALL:
            return self._refuse()
        call.traced[key] += 1
        return Verdict.TRACE

    def traced(self, code: CodeType) -> bool:
        # With a break, the entry's variant has no guards: it would take the whole ones' calls too.
        if code is self.entry and not current().whole:
            self.failed(code, Obstacle(""), True)
            return False
        return True

    def failed(self, code: CodeType, obstacle: Obstacle, for_good: bool) -> None:
        if for_good:
            self.skipped[code, current().signature] = obstacle
        self._note(code, obstacle)

    def layer_runs(self, layer: nn.Module) -> None:
        if not isinstance(layer, _FREE):
            reason = f"{type(layer).__name__} ran outside every graph"
            current().obstacles.append(Obstacle(reason, user_line()))

    def _note(self, code: CodeType, obstacle: Obstacle) -> None:
        if code is self.entry:
            current().starts_running()
        if obstacle.reason:
            name = "the model" if code is self.entry else code.co_qualname
            reason = f"Dynamo skips {name}: {obstacle.reason}"
            current().obstacles.append(obstacle._replace(reason=reason))

    def _refuse(self) -> Verdict:
        current().eager.setdefault(LIMIT_REACHED, user_line())
        return Verdict.RUN_ALL
