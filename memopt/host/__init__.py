"""Weights, gradients and optimizer state that live in pinned host memory.

The card can address that memory, so these are ordinary CUDA tensors, and any code may use them, at
the link's speed. The hot paths copy them to the card instead, beside the computation.

`blocks` makes such tensors, `link` copies them, and `residence` says which weights are there.
`gradients` sends backward's results after them, and `pending` clips them where they are.
`optimizers` hands each step to `stepping`, which
runs `torch.optim` on the card, or to `spilling`, which keeps any other code's results off it.
`products` and `copies` serve other code that meets such tensors, and `jobs` tells all these whose
they are.
"""
