"""What eager's library calls allocate for themselves, estimated from their operands alone.

The planner tries a plan's calls out, or bounds them with a margin. These are eager's own calls, in
the user's layout, and the estimates aim at the measured peak.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.operators import runs_on_onednn

aten = torch.ops.aten


def estimate(op: Any, args: Sequence[Any], results: Sequence[Tensor], on_card: bool) -> int:
    if op is aten.convolution.default:
        return _convolution(args[0], args[1], results[0], args[3:9], on_card, backward=False)
    if op is aten.convolution_backward.default:
        return _convolution(args[1], args[2], args[0], args[4:10], on_card, backward=True)
    name = op.overloadpacket.__name__
    if on_card and (nbytes := attention_backward(name, args)) is not None:
        return nbytes
    if name == "_transformer_encoder_layer_fwd":  # a whole layer: attention, then its hidden units
        return args[0].nbytes * max(5, 1 + len(args[14]) // args[1])
    if op is aten.native_layer_norm.default and not args[0].is_contiguous():
        return args[0].nbytes
    return 0


def attention_backward(name: str, args: Sequence[Any]) -> int | None:
    """On a card. None for any other operator. The arguments may be tensors or a plan's views.

    The query's gradient is summed in float32. Grouped keys' and values' are first made once for
    each of the query's heads.
    """
    if not ("scaled_dot_product" in name and "backward" in name):
        return None
    query, key, value = args[1:4]
    group = query.shape[1] // key.shape[1]
    return 4 * math.prod(query.shape) + (key.nbytes + value.nbytes) * group * (group > 1)


def _convolution(
    image: Tensor,
    weight: Tensor,
    result: Tensor,
    settings: Sequence[Any],
    on_card: bool,
    backward: bool,
) -> int:
    """`settings` are the stride, padding, dilation, transposed, output padding and groups."""
    taps = weight.shape[2:].numel()
    depthwise = settings[-1] > 1 and weight.shape[1] == 1
    channels_first = image.is_contiguous() and result.is_contiguous()
    if on_card:  # cuDNN's tensor-core kernels work on channels-last copies of the operands
        plain_product = taps == 1 and not backward
        copies = channels_first and not (depthwise or plain_product)
        return image.nbytes + weight.nbytes + result.nbytes if copies else 0
    if not runs_on_onednn(image, weight, settings):
        unfolded = result.nbytes // max(1, result.shape[1]) * weight.shape[1] * taps
        return unfolded if taps > 1 else 0
    # oneDNN works on blocked copies: of the weights always, and of channels-first images.
    if channels_first and backward:
        return image.nbytes + max(weight.nbytes, result.nbytes)
    if channels_first:
        return max(image.nbytes + weight.nbytes, result.nbytes)
    if backward and depthwise and taps > 9:
        return 256 * weight.nbytes  # as measured for 7x7 windows at 96, 384 and 768 channels
    return (3 if backward else 2) * weight.nbytes
