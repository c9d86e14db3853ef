"""The autograd nodes of a planned call. Empty tokens link them, and a Backward does the work."""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from .. import compat
from .backward import Backward
from .forward import Forward


class _Run:
    """What a call's nodes share: its forward, and the backward that is under way."""

    def __init__(self, forward: Forward) -> None:
        self.forward, self.lock = forward, threading.RLock()
        self.token = torch.empty(0, device=forward.executable.device)
        self.current: dict[int, Backward] = {}  # by autograd's number for it

    def backward(self) -> Backward:
        if (number := compat.autograd.backward_id()) not in self.current:
            self.current.clear()  # an exception may have cut the last one short
            self.current[number] = Backward(self.forward)
            compat.autograd.after_backward(functools.partial(_end_backward, weakref.ref(self)))
        return self.current[number]


def _end_backward(run: weakref.ref[_Run]) -> None:
    if (alive := run()) is not None:
        alive.current.clear()


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, number: int, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.run, ctx.number, ctx.inputs = run, number, len(tensors)
        run.forward.stage_nodes[number] = weakref.ref(ctx)
        return run.token.detach()

    @staticmethod
    @compat.dynamo.disable  # a backward inside an optimized forward must not be traced
    def backward(ctx: Any, token: torch.Tensor) -> Any:
        with ctx.run.lock:
            gradients = ctx.run.backward().gradients(ctx.number)
        return None, None, *gradients, *[token] * (ctx.inputs - len(gradients))


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, output: int, values: list[Any], *tokens: Any) -> torch.Tensor:
        ctx.run, ctx.output, ctx.tokens = run, output, len(tokens)
        ctx.set_materialize_grads(False)
        run.forward.exit_nodes[output] = weakref.ref(ctx)
        return values[output].detach()

    @staticmethod
    def backward(ctx: Any, tangent: torch.Tensor | None) -> Any:
        with ctx.run.lock:
            ctx.run.backward().arrive(ctx.output, tangent)
        # A real token keeps the next stage on the device's own autograd thread.
        return None, None, None, *[ctx.run.token] * ctx.tokens


compat.autograd.note_node_hooks(_Exit)
_stage, _exit = map(compat.autograd.direct_apply, (_Stage, _Exit))


def connect(forward: Forward, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the outputs, with their history.

    Autograd runs the newest ready node first, so the nodes are made last stage first. They then
    run in the order of the plan.
    """
    run, outputs = _Run(forward), forward.take_outputs()
    topology, receivers = forward.owner.topology, forward.owner.program.receivers
    chains: dict[frozenset[int], torch.Tensor] = {}
    features: list[tuple[frozenset[int], torch.Tensor]] = []
    results = list(outputs)

    def leave_through(output: int) -> None:
        tokens = [token for reached, token in (*chains.items(), *features) if output in reached]
        tokens = tokens or [run.token.detach().requires_grad_()]
        results[output] = _exit(run, output, outputs, *tokens)

    for number in reversed(range(len(topology.stages))):
        stage = topology.stages[number]
        if stage.feature is not None:
            leave_through(stage.feature)
            forward.watchers[stage.feature] = compat.autograd.gradient_watcher(
                results[stage.feature]
            )
            features.append((stage.outputs, _stage(run, number, results[stage.feature])))
        else:
            tensors = [inputs[receivers[receiver].position] for receiver in stage.receivers]
            tensors += [chains[stage.outputs]] if stage.outputs in chains else []
            chains[stage.outputs] = _stage(run, number, *tensors)
    for output in sorted(topology.outputs):
        if output not in forward.exit_nodes:
            leave_through(output)
    return results
