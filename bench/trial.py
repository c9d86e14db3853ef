"""One contender on one case: a forward and a backward, with no optimizer."""

import contextlib
import math
import time
from collections.abc import Iterator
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
        name = contenders.parse(self.contender)[0]
        self.ours, self.replays = name in contenders.MEMOPT_OPTIONS, name == "reduce-overhead"
        # memopt has its own arena, and CUDA graphs their own pool.
        if not (self.ours or self.replays):
            contenders.expand_segments(device)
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
        if self.replays:
            torch.compiler.cudagraph_mark_step_begin()
        with self.modes():
            loss = work.loss(work.model(*work.args, **work.kwargs))
        if not self.case.inference:
            loss.backward()
        return loss.detach()

    def step(self) -> None:
        self.differentiate()
        self.work.model.zero_grad(set_to_none=True)

    def first(self) -> dict[str, Any]:
        """Warm up."""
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
        for _ in range(1 + self.replays):  # the second step only records the CUDA graphs
            self.step()
        if self.ours:
            status = memopt.status(work.model)
            if status.eager_calls or not status.planned_calls:
                raise RuntimeError(f"it ran eagerly: {status.eager_calls}")
            row["predicted_bytes"] = status.plans[-1].peak_bytes
        # Short of memory, cuDNN silently settles on other algorithms, for good.
        if self.device.type == "cuda" and torch.cuda.memory_stats()["num_ooms"]:
            raise torch.OutOfMemoryError("the card was full during the warm-up")
        meter.at_rest(self.device)  # leaves the card to the others
        return row

    def _setting(self) -> dict[str, Any]:
        tensors = (*self.work.model.state_dict(keep_vars=True).values(), *self.work.args)
        return {
            "batch": self.batch,
            "size": self.size,
            "precision": "bf16" if self.mixed else "fp32",
            "resident_bytes": sum(tensor.nbytes for tensor in set(tensors)),
            "versions": contenders.versions(),
            "expandable_segments": contenders.segments_expand(self.device),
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
            # The allocator does not count what a replayed graph uses, but it holds the pool.
            "allocated_bytes": (self.replays and usage.reserved) or usage.allocated,
            "reserved_bytes": usage.reserved,
            "kept_bytes": kept.allocated,
        }

    def seconds(self) -> float:
        return meter.seconds(self.step, self.device, 3 if self.device.type == "cuda" else 1)
