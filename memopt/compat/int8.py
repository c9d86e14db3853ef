"""Let Dynamo trace the product that bitsandbytes' 8-bit layers use on a GPU.

It lists the columns that hold outliers, in a tensor whose size depends on the data, and so would
break the graph at every layer. Only a weight's gradient needs that list afterwards. So for a frozen
weight the whole product becomes one operator, which calls bitsandbytes' own code.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .patching import replaced

_MODULE = "bitsandbytes.autograd._functions"


@torch.library.custom_op("memopt::int8_linear", mutates_args=())
def int8_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    threshold: float,
) -> torch.Tensor:
    library = sys.modules[_MODULE]
    state = library.MatmulLtState(CB=weight, SCB=scales)
    state.threshold, state.has_fp16_weights = threshold, False
    with torch.no_grad():  # under autocast, its result's dtype depends on whether it met outliers
        return library.MatMul8bitLt.apply(x, weight, None, bias, state).to(x.dtype)


def _remember(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    weight, scales = context.saved_tensors
    of_x = of_bias = None
    if context.needs_input_grad[0]:
        of_x = gradient @ weight.to(gradient.dtype).mul_(scales[:, None] * (1 / 127))
    if context.needs_input_grad[3]:
        of_bias = gradient.flatten(0, -2).sum(0)
    return of_x, None, None, of_bias, None


int8_linear.register_fake(lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]))
int8_linear.register_autograd(_backward, setup_context=_remember)


def _is_frozen(x: Any, weight: Any, out: Any, bias: Any, state: Any) -> bool:
    trained = state.has_fp16_weights or state.CB is None or weight.requires_grad
    return not trained and x.dim() in (2, 3) and x.numel() != 0


def _as_one_operator(x: Any, weight: Any, out: Any, bias: Any, state: Any) -> torch.Tensor:
    return torch.ops.memopt.int8_linear.default(x, state.CB, state.SCB, bias, state.threshold)


@contextlib.contextmanager
def int8_layers_traced() -> Iterator[None]:
    from torch._dynamo import variables
    from torch._dynamo.variables.misc import AutogradFunctionVariable

    def call_apply(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        def inlined(ours: Any) -> Any:
            return variables.UserFunctionVariable(ours).call_function(tx, args, {})

        is_product = function.fn_cls is getattr(sys.modules.get(_MODULE), "MatMul8bitLt", None)
        if is_product and len(args) == 5 and inlined(_is_frozen).as_python_constant():
            return inlined(_as_one_operator)
        return stock(function, tx, args, kwargs)

    stock = AutogradFunctionVariable.call_apply
    with replaced(AutogradFunctionVariable, "call_apply", call_apply):
        yield
