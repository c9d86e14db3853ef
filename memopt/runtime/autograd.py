"""The autograd nodes of a planned call. Empty tokens link them; the work is done by a Run."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import compat

if TYPE_CHECKING:
    from .run import Run


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: "Run", number: int, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.run, ctx.number, ctx.inputs = run, number, len(tensors)
        run.stage_nodes[number] = weakref.ref(ctx)
        return run.token.detach()

    @staticmethod
    def backward(ctx: Any, token: torch.Tensor) -> Any:
        gradients = ctx.run.gradients(ctx.number)
        return None, None, *gradients, *[token] * (ctx.inputs - len(gradients))


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: "Run", output: int, values: list[Any], *tokens: Any) -> torch.Tensor:
        ctx.run, ctx.output, ctx.tokens = run, output, len(tokens)
        ctx.set_materialize_grads(False)
        run.exit_nodes[output] = weakref.ref(ctx)
        return values[output].detach()

    @staticmethod
    def backward(ctx: Any, tangent: torch.Tensor | None) -> Any:
        ctx.run.arrive(ctx.output, tangent)
        # A real token keeps the next stage on the device's own autograd thread.
        return None, None, None, *[ctx.run.token] * ctx.tokens


compat.autograd.note_node_hooks(_Exit)


def connect(
    run: "Run", inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Give the outputs their history.

    Autograd runs the newest ready node first, so the nodes are made last stage first. They then
    run in the order of the plan.
    """
    topology, receivers = run.graph.topology, run.graph.program.receivers
    chains: dict[frozenset[int], torch.Tensor] = {}
    features: list[tuple[frozenset[int], torch.Tensor]] = []
    results = list(outputs)

    def leave_through(output: int) -> None:
        tokens = [token for reached, token in (*chains.items(), *features) if output in reached]
        tokens = tokens or [run.token.detach().requires_grad_()]
        results[output] = _Exit.apply(run, output, outputs, *tokens)

    for number in reversed(range(len(topology.stages))):
        stage = topology.stages[number]
        if stage.feature is not None:
            leave_through(stage.feature)
            run.watchers[stage.feature] = compat.autograd.gradient_watcher(results[stage.feature])
            features.append((stage.outputs, _Stage.apply(run, number, results[stage.feature])))
        else:
            tensors = [inputs[receivers[receiver].position] for receiver in stage.receivers]
            tensors += [chains[stage.outputs]] if stage.outputs in chains else []
            chains[stage.outputs] = _Stage.apply(run, number, *tensors)
    for output in sorted(topology.outputs):
        if output not in run.exit_nodes:
            leave_through(output)
    return results
