"""Which Python frames Dynamo traces for one model, and why the others run eagerly."""

import math
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import compat, module_state
from ..capture.masks import THEIR_FILE
from ..compat.dynamo import Obstacle, Verdict
from ..compat.variants import History
from .call import Attempt, Call, current, user_line
from .coverage import bytes_in
from .limit import LIMIT_REACHED, Limit

_FREE = (nn.Identity, nn.Flatten, nn.Unflatten)
_SKIPPED_FOR_ALL = 3  # shapes at which a frame must fail, and never succeed
_RESTLESS = 3  # variants, if they came in most of the calls so far
_KEEPS_CHANGING = "its arguments keep changing in ways that symbolic sizes do not cover"
ROUND_LENGTH = 32  # a length that was chosen is a multiple of this, as a rule


def looks_padded(x: torch.Tensor) -> bool:
    """Whether it is a batch of ids that seems to be padded to its longest row."""
    is_ids = x.dtype is torch.int64 and x.dim() == 2 and not x.is_nested
    return is_ids and x.shape[1] > ROUND_LENGTH and bool(x.shape[1] % ROUND_LENGTH)


def _padded_tokens(call: Call) -> set[tuple[int, ...]]:
    """Their shapes. The next batch will have another length, so a plan for this one is wasted."""
    return set() if call.rehearsal else {tuple(x.shape) for x in call.tensors if looks_padded(x)}


def _kind_of_input(call: Call) -> Hashable:
    """The call's signature, without the lengths that the next batch will not have."""
    padded = _padded_tokens(call)
    return call.mode, tuple(None if shape in padded else shape for shape in call.shapes)


class _FirstBreak(NamedTuple):
    kind: Hashable  # of the call's input
    state: list[Any]  # of the model, before that call
    until: int  # the last call in which the state is compared


def _state_of(model: nn.Module | None) -> list[Any]:
    """Its plain attributes, and how many tensors it holds beside its weights."""
    if model is None:
        return []
    held = (value for each in model.modules() for value in vars(each).values())
    tensors = sum(map(torch.is_tensor, (*held, *model.buffers())))
    return [tensors, *(each[1:] for each in module_state.plain_attributes(model))]


class Frames:
    def __init__(self, entry: CodeType) -> None:
        self.entry = entry
        self.limits: dict[tuple[CodeType, bool], Limit] = defaultdict(Limit)
        self.histories: dict[tuple[CodeType, Hashable], History] = defaultdict(History)
        # By input, so that one odd input does not cost the others their plans; then by mode.
        self.skipped: dict[tuple[CodeType, Hashable], Obstacle] = {}
        self._failures: Counter[tuple[CodeType, Hashable]] = Counter()
        self._first_breaks: dict[Hashable, _FirstBreak] = {}  # by mode

    def before(self, code: CodeType) -> Verdict:
        call = current()
        if code.co_filename.endswith(THEIR_FILE):  # traced, it would make a mask that eager drops
            return Verdict.RUN_ALL
        if code is self.entry:
            self._forget_a_passing_break(call)
        skipped = self.skipped
        obstacle = skipped.get((code, call.mode)) or skipped.get((code, _kind_of_input(call)))
        if obstacle is not None:
            self._note(code, obstacle)
            return Verdict.RUN
        variants = self.histories[code, call.mode].variants
        if variants and code is not self.entry and not compat.dynamo.is_container(code):
            own, with_resumes = map(call.is_light, call.glue.of_frame(code, call.mode))
            if with_resumes:
                call.glue_frames.add(code)
                return Verdict.RUN
            # It is traced only to reach its next break, and what it calls can be traced instead.
            if own and variants >= max(_RESTLESS, call.number / 2):
                self.skipped[code, call.mode] = Obstacle(_KEEPS_CHANGING)
                return self.before(code)
        if self.limits[code, torch.is_grad_enabled()].allows(call.number, call.size):
            return Verdict.TRACE
        if code is self.entry:
            call.eager.setdefault(LIMIT_REACHED, user_line())
            return Verdict.RUN_ALL
        call.obstacles.append(Obstacle(LIMIT_REACHED))
        return Verdict.RUN

    def _forget_a_passing_break(self, call: Call) -> None:
        """A model that has set itself up in its first call is traced once more."""
        first = self._first_breaks.get(call.mode)
        if first is None or call.number > first.until:
            return
        if call.rehearsal:
            self._first_breaks[call.mode] = first._replace(until=call.number + 2)
        elif first.state != _state_of(call.module):
            self._first_breaks[call.mode] = first._replace(until=-1)
            self.skipped = {key: each for key, each in self.skipped.items() if key[1] != first.kind}

    def attempts(self, code: CodeType) -> Iterator[tuple[History, bool]]:
        call = current()
        history = self.histories[code, call.mode]
        # Layers that share a frame differ in their sizes within one call, and that is no change.
        has_run = call.traced.setdefault(code, history.variants) > 0
        # Until a graph has run, frames are given the tokens, and not what was made of them.
        history.tokens = () if has_run or call.sites else _padded_tokens(call)
        changes = has_run or bool(history.tokens)
        for leave_open in [True, False] if changes and history.can_be_open else [False]:
            call.attempt = Attempt(history, leave_open, is_second=changes and not leave_open)
            yield history, leave_open

    def traced(self, code: CodeType, matches: Callable[[Any], bool]) -> bool:
        call = current()
        # With a break, the entry's variant has no guards: it would take the whole ones' calls too.
        if code is self.entry and not call.whole:
            return False
        assert call.attempt is not None
        history = call.attempt.history
        history.variants += 1
        history.can_be_open = not call.attempt.is_second
        if not call.attempt.left_open:
            history.fixed.append(matches)
        return True

    def failed(self, code: CodeType, obstacle: Obstacle, for_good: bool) -> None:
        call = current()
        if for_good and code is self.entry and call.mode not in self._first_breaks:
            until = call.number + 1 + call.rehearsal  # what a rehearsal sets up is undone
            found = _FirstBreak(_kind_of_input(call), _state_of(call.module), until)
            self._first_breaks[call.mode] = found
        if for_good:
            self._failures[key := (code, call.mode)] += 1
            always = self._failures[key] >= _SKIPPED_FOR_ALL and not self.histories[key].variants
            self.skipped[key if always else (code, _kind_of_input(call))] = obstacle
        self._note(code, obstacle)

    def layer_runs(self, layer: nn.Module, arguments: Any) -> None:
        if not isinstance(layer, _FREE):
            call, reason = current(), f"{type(layer).__name__} ran outside every graph"
            call.obstacles.append(Obstacle(reason, user_line()))
            call.ran_layers = True
            call.unplanned_bytes += bytes_in(arguments)
            for frame, _ in traceback.walk_stack(None) if call.glue_frames else ():
                if frame.f_code in call.glue_frames:  # it is no glue after all
                    call.glue.saw_graph(frame.f_code, call.mode, math.inf)

    def function_runs(self, code: CodeType) -> None:
        reason = f"{code.co_qualname} ran outside every graph"
        current().obstacles.append(Obstacle(reason, user_line()))

    def _note(self, code: CodeType, obstacle: Obstacle) -> None:
        if code is self.entry:
            current().starts_running()
        if obstacle.reason:
            name = "the model" if code is self.entry else code.co_qualname
            reason = f"Dynamo skips {name}: {obstacle.reason}"
            current().obstacles.append(obstacle._replace(reason=reason))
