"""Give the products of a mixture of experts a backward that can be traced, and pruned.

PyTorch traces `grouped_mm` only in bfloat16, so transformers puts an operator of its own in the
graph for other dtypes. That one's backward reads the groups' sizes while it is traced, or in later
versions computes the gradient of frozen experts too.
"""

import itertools
from typing import Any

import torch
from torch import fx

_THEIRS = ("transformers.grouped_mm_fallback", "transformers.grouped_mm_fallback.default")


def _groups(ends: torch.Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


def _empty_result(left: torch.Tensor, right: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    groups = offs.shape if right.dim() == 2 else ()
    return left.new_empty(*groups, left.shape[0], right.shape[-1])


@torch.library.custom_op("memopt::grouped_mm", mutates_args=())
def grouped_mm(left: torch.Tensor, right: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """Each group of rows times its own matrix; or, of two matrices, a product for each group.

    `offs` has the groups' ends. Rows after the last give zeros.
    """
    out, groups = _empty_result(left, right, offs), _groups(offs)
    for index, group in enumerate(groups):
        if right.dim() == 2:
            torch.mm(left[:, group], right[group], out=out[index])
        else:
            torch.mm(left[group], right[index], out=out[group])
    if right.dim() == 3:
        out[groups[-1].stop :] = 0
    return out


def _backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    left, right, offs = context.saved_tensors
    of_left, of_right, _ = context.needs_input_grad
    if right.dim() == 2:  # for a second derivative
        return grouped_mm(right, gradient.mT, offs).mT, grouped_mm(left.mT, gradient, offs), None
    return (
        grouped_mm(gradient, right.mT, offs) if of_left else None,
        _of_weights(right, left, gradient, offs) if of_right else None,
        None,
    )


def _of_weights(
    weights: torch.Tensor, rows: torch.Tensor, gradient: torch.Tensor, offs: torch.Tensor
) -> torch.Tensor:
    """The weights' gradient, in their own layout, so that it needs no copy."""
    if weights.stride(1) == 1:
        return grouped_mm(gradient.mT, rows, offs).mT
    return grouped_mm(rows.mT, gradient, offs)


grouped_mm.register_fake(_empty_result)
grouped_mm.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def replace_grouped_products(graph: fx.GraphModule) -> None:
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            nodes = [node for node in module.graph.nodes if str(node.target) in _THEIRS]
            for node in nodes:
                named = (node.kwargs[n] for n in ("input", "weight", "offs") if n in node.kwargs)
                node.args, node.kwargs = (*node.args, *named), {}
                node.target = torch.ops.memopt.grouped_mm.default
            if nodes:
                module.recompile()
