"""Every private PyTorch API that memopt uses, by subject. Tested on torch 2.11 and 2.14."""

from . import (
    aot,
    attention,
    autograd,
    callers,
    cuda,
    dynamo,
    fake,
    fsdp,
    interception,
    operators,
    profiler,
    subclasses,
    symbolic,
    tensors,
    unread,
    variants,
)

__all__ = [
    "aot",
    "attention",
    "autograd",
    "callers",
    "cuda",
    "dynamo",
    "fake",
    "fsdp",
    "interception",
    "operators",
    "profiler",
    "subclasses",
    "symbolic",
    "tensors",
    "unread",
    "variants",
]
