"""Train and run PyTorch models in far less GPU memory, and faster, with one line."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from .api import optimize, restore, share_key, status
from .devices import GPU, ExternalOp, borrow, copy_, extract, receive_tensor, send_tensor
from .errors import BudgetError, MemoptWarning
from .report import Report, max_batch_size, profile

if TYPE_CHECKING:
    from . import resnet

__version__ = "0.2.0.dev0"

__all__ = [
    "GPU",
    "BudgetError",
    "ExternalOp",
    "MemoptWarning",
    "Report",
    "borrow",
    "copy_",
    "extract",
    "max_batch_size",
    "optimize",
    "profile",
    "receive_tensor",
    "resnet",
    "restore",
    "send_tensor",
    "share_key",
    "status",
]


def __getattr__(name: str) -> ModuleType:
    """Load `memopt.resnet` on first use."""
    if name != "resnet":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.resnet")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
