"""Parts that many operators' kinds have in common."""

from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any

from ...ir import Form, Measured, Op, OpKind, Place, Places, View, views_in
from ...kernels import launch

Access = Callable[[Op, View, Place], Places | None]

# True while a graph that was captured on the CPU is planned for a card that is not there.
cpu_stands_in = ContextVar("cpu_stands_in", default=False)


def leading(count: int, summed: Collection[int] = (), least_rank: int = 0) -> Access:
    """The first dimension of so many arguments, and of the results, runs over independent samples.

    `summed` are the positions of results that are sums over the samples instead.
    """

    def access(op: Op, operand: View, place: Place) -> Places | None:
        args = views_in([op.args, op.kwargs])
        is_weights_too = set(args[:count]) & set(args[count:])
        if place.dim != 0 or len(operand.shape) < least_rank or is_weights_too:
            return None
        found: Places = dict.fromkeys(args[:count], place)
        return found | {r: None if at in summed else place for at, r in enumerate(op.results) if r}

    return access


def measured_or(estimate: Callable[[Op], int]) -> Callable[[Op, Measured], int]:
    """A workspace that is found by trying the call out, where that is possible."""
    return lambda op, measured: estimate(op) if (found := measured(op)) is None else found


def on_cuda(op: Op) -> bool:
    """For its price and its workspace."""
    return op.operands[0].device.type == "cuda" or cpu_stands_in.get()


def kernel_kind(build: Callable[..., launch.Kernel], **fields: Any) -> OpKind:
    """`build` takes the op's arguments and then its results, as views."""

    def run(op: Op) -> tuple[launch.Kernel, list[View]]:
        return build(*op.args, *op.results), op.operands

    return OpKind(
        Form.KERNEL,
        run,
        graph_safe=True,
        in_triton=lambda op: launch.supports(view.dtype for view in op.operands),
        workspace=lambda op, measured: run(op)[0].reference_workspace,
        **fields,
    )
