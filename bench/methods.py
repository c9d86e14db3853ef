"""The ways of running a whole loop that are compared. Each is NAME[@VALUE], or several with "+"."""

import os
import socket
from typing import Any

import torch
from torch import nn

import memopt
from bench.contenders import checkpoint_blocks, compile_model
from bench.jobs import Job
from memopt.plan.budget import Budget
from memopt.sizes import parse_bytes

PEERS = ("eager", "checkpoint", "liger", "fsdp", "compile", "reduce-overhead")
OURS = ("memopt", "cap")


def parse(method: str) -> dict[str, str]:
    """Each part's value by its name, in the order in which they are applied."""
    parts = {name: value for name, _, value in (p.partition("@") for p in method.split("+"))}
    for name, value in parts.items():
        if name not in (*PEERS, *OURS):
            raise ValueError(f"unknown method {name!r}; choose from {', '.join(PEERS + OURS)}")
        if name == "memopt":
            Budget.parse(value or None)
        elif not parse_bytes(value) if name == "cap" else value:
            raise ValueError(f"bad value in {method!r}: memopt takes a budget, and cap a size")
    return parts


def is_ours(method: str) -> bool:
    return bool(parse(method).keys() & OURS)


def apply(method: str, job: Job, device: torch.device) -> None:
    """Change the job's model in place, as each method's own documentation says."""
    model, inner = job.model, _pretrained(job.model)
    for name, value in parse(method).items():
        if name == "checkpoint" and inner is not None:
            inner.gradient_checkpointing_enable({"use_reentrant": False})
        elif name == "checkpoint":
            checkpoint_blocks(model, job.blocks)
        elif name == "liger":
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            if inner is None:
                raise ValueError("Liger's kernels are for Hugging Face's models")
            _apply_liger_kernel_to_instance(inner)
        elif name == "fsdp":
            _offload(job, device)
        elif name in ("compile", "reduce-overhead"):
            compile_model(model, cuda_graphs=name == "reduce-overhead")
        elif name == "memopt":
            memopt.optimize(model, budget=value or None)
        elif name == "cap":
            memopt.optimize(model, memory=value, device=device)


def _pretrained(model: nn.Module) -> Any:
    """The Hugging Face model inside it, if any."""
    return next(
        (m for m in model.modules() if "gradient_checkpointing_enable" in dir(type(m))), None
    )


def _offload(job: Job, device: torch.device) -> None:
    """FSDP2 on one rank, with the weights, their gradients and the optimizer on the host."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    on_gpu = device.type == "cuda"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback
    backend = "cuda:nccl,cpu:gloo" if on_gpu else "gloo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    mesh, policy = init_device_mesh(device.type, (1,)), CPUOffloadPolicy(pin_memory=on_gpu)
    blocks = [module for module in job.model.modules() if type(module).__name__ in job.blocks]
    for module in (*blocks, job.model):
        fully_shard(module, mesh=mesh, offload_policy=policy)
