"""Run scripts in processes of their own."""

import os
import pathlib
import socket
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[2]


def python(*arguments):
    path = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    loopback = socket.if_nameindex()[0][1]
    extra = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    extra["NCCL_SOCKET_IFNAME"] = loopback
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | extra, capture_output=True, text=True, timeout=900
    )


def torchrun(*arguments, ranks=2):
    """On loopback."""
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    return python(
        "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous, *arguments
    )
