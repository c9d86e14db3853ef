"""ResNets and their set-up. Only the commands need the `train` extra."""

from .api import build, setup
from .options import Options

__all__ = ["Options", "build", "setup"]
