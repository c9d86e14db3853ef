"""One contender on one case. It has a process to itself, as allocators and compilers keep state."""

import contextlib
import importlib.metadata
import math
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

import memopt
from bench import contenders
from bench.cases import Case, Pair
from bench.workloads import Workload
from memopt.report import meter
from memopt.report.recorder import record_step
from memopt.report.request import Request

_SMALL_BATCH = 4


class _WithLoss(torch.nn.Module):
    """As a step calls the model: the loss counts, and outputs that it does not need are dropped."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.model, self.loss = work.model, work.loss

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.loss(self.model(*args, **kwargs))


class Trial:
    def __init__(self, pair: Pair, device: torch.device) -> None:
        """On a CPU the sizes are small, and the precision is float32."""
        self.case, self.contender, self.device = Case.parse(pair.case), pair.contender, device
        recipe, small = self.case.recipe, device.type == "cpu"
        usual = (self.case.inference and recipe.inference_batch) or recipe.batch
        self.batch = self.case.batch or (_SMALL_BATCH if small else usual)
        self.size = recipe.small_size if small else recipe.size
        self.mixed = recipe.mixed and not small
        torch.manual_seed(0)
        self.work = recipe.build(device.type, self.batch, self.size, self.mixed)
        self.work.model.train(not self.case.inference)
        resident = meter.at_rest(device).allocated
        self.base = meter.Usage(resident, resident)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        with (
            torch.autocast(self.device.type, torch.bfloat16, self.mixed),
            torch.set_grad_enabled(not self.case.inference),
        ):
            yield

    def differentiate(self) -> torch.Tensor:
        work = self.work
        with self.modes():
            loss = work.loss(work.model(*work.args, **work.kwargs))
        if not self.case.inference:
            loss.backward()
        return loss.detach()

    def step(self) -> None:
        self.differentiate()
        self.work.model.zero_grad(set_to_none=True)

    def warm_up(self) -> dict[str, Any]:
        work, row = self.work, self._setting()
        if self.contender == "eager":
            row |= self._predict_eager()
        started = time.perf_counter()
        with self.modes():
            blocks = self.case.recipe.blocks
            contenders.apply(self.contender, work.model, work.args, work.kwargs, blocks)
        torch.manual_seed(1)
        row["loss"] = self.differentiate().item()
        row["setup_seconds"] = time.perf_counter() - started
        norms = (p.grad.norm().item() for p in work.model.parameters() if p.grad is not None)
        row["gradient_norm"] = math.hypot(*norms)
        work.model.zero_grad(set_to_none=True)
        self.step()
        if contenders.parse(self.contender)[0] in contenders.MEMOPT_OPTIONS:
            status = memopt.status(work.model)
            if status.eager_calls or not status.planned_calls:
                raise RuntimeError(f"it ran eagerly: {status.eager_calls}")
            row["predicted_bytes"] = status.plans[-1].peak_bytes
        meter.at_rest(self.device)  # leaves the card to the others
        return row

    def _setting(self) -> dict[str, Any]:
        tensors = (*self.work.model.state_dict(keep_vars=True).values(), *self.work.args)
        return {
            "batch": self.batch,
            "size": self.size,
            "precision": "bf16" if self.mixed else "fp32",
            "resident_bytes": sum(tensor.nbytes for tensor in set(tensors)),
            "versions": {"torch": str(torch.__version__), **_versions("triton", "memopt")},
        }

    def _predict_eager(self) -> dict[str, int]:
        work = self.work
        with self.modes():
            request = Request(
                _WithLoss(work), None, example_inputs=work.args, example_kwargs=work.kwargs
            )
            trace = record_step(request.subject(fake=True))
        every = sum(tensor.nbytes for tensor in trace.tensors)
        return {"predicted_bytes": trace.peak, "all_tensors_bytes": every}

    def memory(self) -> dict[str, int | None]:
        kept = meter.at_rest(self.device).above(self.base)
        usage = meter.peak(self.step, self.device).above(self.base)
        return {
            "allocated_bytes": usage.allocated,
            "reserved_bytes": usage.reserved,
            "kept_bytes": kept.allocated,
        }

    def seconds(self) -> float:
        return meter.seconds(self.step, self.device, 3 if self.device.type == "cuda" else 1)


def _versions(*names: str) -> dict[str, str]:
    found = {}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def serve(pair: Pair, device: torch.device, compile_threads: int, pipe: Connection) -> None:
    """Warm up, and then answer calls of the trial's methods by name, until killed."""
    from torch._inductor import config

    config.compile_threads = compile_threads
    if device.type == "cuda":
        torch.set_num_threads(1)  # OpenMP's threads spin while they wait, on the others' cores
    try:
        trial = Trial(pair, device)
        row = trial.warm_up()
        # Short of memory, cuDNN silently settles on other algorithms, for good.
        if device.type == "cuda" and torch.cuda.memory_stats()["num_ooms"]:
            raise torch.OutOfMemoryError("the card was full during the warm-up")
        pipe.send(row)
        while True:
            pipe.send(getattr(trial, pipe.recv())())
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        pipe.send(Failure(f"{type(error).__name__}: {cause}"))


class Failure(Exception):
    """Why a pair has no figures."""
