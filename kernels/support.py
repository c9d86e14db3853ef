"""Where Triton can run. This module imports without Triton; the kernel modules do not."""

import functools
import importlib.util
import os
import threading

import torch

# Triton 3.6 gives every kernel's launcher one module name, and CPython then reuses one module
# object for them. Two threads that load kernels at once may each get the other's launcher.
loading = threading.RLock()


@functools.cache
def triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    """Whether kernels run in Triton's interpreter, which takes CPU tensors."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def triton_runs_on(device: torch.device) -> bool:
    if not triton_installed():
        return False
    if device.type == "cuda":
        return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and interpreting()
