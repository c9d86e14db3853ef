"""One method on one whole loop, which accumulates, clips, and steps AdamW and a schedule."""

import itertools
import resource
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

import memopt
from bench import methods
from bench.cases import Pair
from bench.contenders import expand_segments, segments_expand, versions
from bench.jobs import LOOPS, Job
from bench.rows import Row
from memopt.compat.profiler import cpu_peak_bytes
from memopt.sizes import parse_bytes

_WARM_UP = 2  # steps that are left out of the median


class LoopTrial:
    def __init__(self, pair: Pair, device: torch.device) -> None:
        self.loop, self.method = LOOPS[pair.case], pair.contender
        self.parts, self.device = methods.parse(self.method), device
        # memopt has its own arena, and CUDA graphs their own pool.
        if not (methods.is_ours(self.method) or "reduce-overhead" in self.parts):
            expand_segments(device)
        self.numbers: list[tuple[float, float]] = []
        self.stamps: list[float] = []
        self.resident = 0

    def first(self) -> Row:
        torch.manual_seed(0)
        job = self.loop.build(self.device.type)
        job.model.train()
        weights = sum(each.nbytes for each in job.model.parameters())
        if on_host := bool(self.parts.keys() & {"cap", "fsdp"}):
            job.model.cpu()  # it was built on the card only to draw the others' weights
        if self.device.type == "cuda":
            memory = self._on_the_card(job)
        else:  # whose allocator keeps no cache, and counts only from now on
            peak = cpu_peak_bytes(lambda: self._run(job)) + weights * (not on_host)
            memory = {"allocated_bytes": peak, "reserved_bytes": peak}
        losses, norms = zip(*self.numbers)
        row = self._times() | memory
        row |= {"losses": losses, "norms": norms, "weight_bytes": weights}
        row["resident_bytes"] = self.resident
        row["host_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        row["expandable_segments"] = segments_expand(self.device)
        row["versions"] = versions("transformers", *["liger-kernel"] * ("liger" in self.parts))
        if methods.is_ours(self.method):
            status = memopt.status(job.model)
            row |= {"planned_calls": status.planned_calls, "eager_calls": status.eager_calls}
        return row

    def _on_the_card(self, job: Job) -> dict[str, int]:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        if cap := parse_bytes(self.parts.get("cap")):  # as on a card that has no more
            torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info()[1]))
        self._run(job)
        return {
            "allocated_bytes": torch.cuda.max_memory_allocated(),
            "reserved_bytes": torch.cuda.max_memory_reserved(),
        }

    def _run(self, job: Job) -> None:
        self.stamps.append(time.perf_counter())
        methods.apply(self.method, job, self.device)
        torch.manual_seed(1)
        for numbers in self._steps(job):
            self.numbers.append(numbers)
            self.stamps.append(time.perf_counter())

    def _steps(self, job: Job) -> Iterator[tuple[float, float]]:
        """Each step's loss and gradient norm. Reading them waits for the card."""
        trained = [each for each in job.model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=4)
        mixed = job.autocast and self.device.type == "cuda"
        for step in range(self.loop.steps_on(self.device)):
            calls, total = job.calls(step), torch.zeros((), device=self.device)
            for args, kwargs in calls:
                if "reduce-overhead" in self.parts:
                    torch.compiler.cudagraph_mark_step_begin()
                with torch.autocast(self.device.type, torch.bfloat16, mixed):
                    loss = job.loss(job.model(*args, **kwargs)) / len(calls)
                loss.backward()
                total += loss.detach()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            yield float(total), float(norm)
        state = (each for own in optimizer.state.values() for each in own.values())
        held = itertools.chain(job.model.parameters(), job.model.buffers(), state)
        self.resident = sum(each.nbytes for each in held)

    def _times(self) -> dict[str, Any]:
        """Set-up is all the time beyond median steps, so a stall in a late step counts too."""
        steps = [after - before for before, after in itertools.pairwise(self.stamps)]
        median = statistics.median(steps[_WARM_UP:])
        return {"seconds": median, "setup_seconds": max(0.0, sum(steps) - median * len(steps))}
