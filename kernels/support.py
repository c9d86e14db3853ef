"""Where Triton can run. This module imports without Triton; the kernel modules do not."""

import functools
import importlib.util
import os
import shutil
import threading
import warnings

import torch

from ..errors import MemoptWarning, first_line

_COMPILERS = ("gcc", "clang")  # those that Triton looks for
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
    if device.type != "cuda":
        return device.type == "cpu" and interpreting()
    capable = not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    return capable and (interpreting() or _triton_builds())


@functools.cache
def _triton_builds() -> bool:
    """It compiles C to reach the driver and to launch kernels, which a slim image cannot do."""
    try:
        if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else _COMPILERS)):
            raise FileNotFoundError("there is no C compiler")  # its cache may hide that for a while
        with loading:
            importlib.import_module("triton").runtime.driver.active.get_current_device()
    except Exception as error:  # missing headers, a read-only cache, no libcuda: each has its type
        warnings.warn(
            f"Triton cannot build its kernels here ({first_line(error)}), so memopt runs on plain "
            "PyTorch, which is slower. Install gcc and Python's headers.",
            MemoptWarning,
            stacklevel=1,
        )
        return False
    return True
