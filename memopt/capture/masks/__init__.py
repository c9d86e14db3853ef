"""Attention without a square mask, wherever a fused kernel can do without.

While it is being traced, Hugging Face's code builds a mask where it would otherwise pass none.
That is twice as slow, takes more memory, and draws dropout from another kernel than eager does.

`terms` takes a mask apart, `recipe` works a term out for one call, `grouped_heads` undoes repeats,
`simplify` changes the graph, and `kernels` has the calls that it puts in.
"""

from .simplify import THEIR_FILE, simplify_masks

__all__ = ["THEIR_FILE", "simplify_masks"]
