"""What eager's library calls allocate for themselves, estimated from their operands alone.

The planner tries a plan's calls out, or bounds them with a margin. These are eager's own calls, in
the user's layout, and the estimates aim at the measured peak.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..compat.operators import runs_on_onednn

aten = torch.ops.aten


class _Convolution(NamedTuple):
    image: torch.Tensor
    weight: torch.Tensor
    result: torch.Tensor
    settings: Sequence[Any]  # stride, padding, dilation, transposed, output padding, groups
    backward: bool

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.image.nbytes, self.weight.nbytes, self.result.nbytes

    @property
    def taps(self) -> int:
        return self.weight.shape[2:].numel()

    @property
    def depthwise(self) -> bool:
        return self.settings[-1] > 1 and self.weight.shape[1] == 1

    @property
    def channels_first(self) -> bool:
        return self.image.is_contiguous() and self.result.is_contiguous()


def estimate(op: Any, args: Sequence[Any], results: Sequence[torch.Tensor]) -> int:
    if op in (aten.convolution.default, aten.convolution_backward.default):
        if op is aten.convolution.default:
            call = _Convolution(args[0], args[1], results[0], args[3:9], False)
        else:
            call = _Convolution(args[1], args[2], args[0], args[4:10], True)
        return _on_cuda(call) if call.image.is_cuda else _on_cpu(call)
    name = op.overloadpacket.__name__
    if name.startswith("_scaled_dot_product") and name.endswith("backward") and args[1].is_cuda:
        return 4 * args[1].numel()  # the query's gradient is summed in float32
    if name == "_transformer_encoder_layer_fwd":  # a whole layer: attention, then its hidden units
        return args[0].nbytes * max(5, 1 + len(args[14]) // args[1])
    if op is aten.native_layer_norm.default and not args[0].is_contiguous():
        return args[0].nbytes
    return 0


def _on_cuda(call: _Convolution) -> int:
    """cuDNN's tensor-core kernels work on channels-last copies of the operands."""
    plain_product = call.taps == 1 and not call.backward
    return sum(call.sizes) if call.channels_first and not (call.depthwise or plain_product) else 0


def _on_cpu(call: _Convolution) -> int:
    """oneDNN works on blocked copies: of the weights always, and of channels-first images."""
    image, weight, result = call.sizes
    if not runs_on_onednn(call.image, call.weight, call.settings):
        unfolded = result // max(1, call.result.shape[1]) * call.weight.shape[1] * call.taps
        return unfolded if call.taps > 1 else 0
    if call.channels_first:
        return image + max(weight, result) if call.backward else max(image + weight, result)
    if call.backward and call.depthwise and call.taps > 9:
        return 256 * weight  # as measured for 7x7 windows at 96, 384 and 768 channels
    return (3 if call.backward else 2) * weight
