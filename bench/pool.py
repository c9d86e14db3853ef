"""Warm trials up side by side, a wave at a time, so that each can then be timed on an idle card."""

import functools
import multiprocessing
import os
import re
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any

import torch

from bench.cases import Pair
from bench.trial import Failure, serve

_GIB = 1 << 30
_ANSWER_SECONDS = 300


@functools.cache
def _context() -> Any:
    """Workers are forked from a process that has done the slow imports, and never touched CUDA."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.trial", "torchvision"])
    return context


class Worker:
    def __init__(self, pair: Pair, device: torch.device, compile_threads: int) -> None:
        context = _context()
        self.pair, self.started = pair, time.monotonic()
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(pair, device, compile_threads, theirs))
        self.process.start()
        theirs.close()
        self.warm: dict[str, Any] | Failure | None = None

    def receive(self, seconds: float) -> Any:
        try:
            return self.pipe.recv() if self.pipe.poll(seconds) else Failure("the time limit passed")
        except (EOFError, OSError):
            return Failure("the process died")

    def ask(self, method: str) -> Any:
        self.pipe.send(method)
        if isinstance(answer := self.receive(_ANSWER_SECONDS), Failure):
            raise answer
        return answer

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def _may_be_crowding(warm: object) -> bool:
    """On a full card, CUDA's libraries fail with errors of their own."""
    return isinstance(warm, Failure) and bool(
        re.search("OutOfMemory|CUDNN_|CUBLAS_|CUDA", str(warm))
    )


class Pool:
    def __init__(
        self, pairs: Sequence[Pair], device: torch.device, jobs: int | None, limit: float
    ) -> None:
        """`limit` is the seconds that one warm-up may take."""
        self.pending, self.device, self.limit = list(pairs), device, limit
        self.cores = len(os.sched_getaffinity(0))
        room = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // (4 * _GIB)
        if device.type == "cuda":
            # A warm trial holds under 2 GiB of the card while it waits, and a step up to 12.
            room = min(room, torch.cuda.get_device_properties(device).total_memory // (3 * _GIB))
        self.wave = max(1, room)
        self.jobs = jobs or max(1, min(self.cores, self.wave // 2))
        self.workers: dict[Pair, Worker] = {}

    def take(self, pair: Pair) -> Worker:
        """A worker whose warm-up is over, as are all the others'."""
        if pair not in self.workers:
            wave = [pair, *(each for each in self.pending if each != pair)][: self.wave]
            self.pending = [each for each in self.pending if each not in wave]
            self._warm_up(wave, self.jobs)
            crowded = [each for each in wave if _may_be_crowding(self.workers[each].warm)]
            self._warm_up(crowded if len(wave) > 1 else [], 1)
        return self.workers.pop(pair)

    def _warm_up(self, pairs: Sequence[Pair], jobs: int) -> None:
        queue, running = list(pairs), list[Worker]()
        while queue or running:
            while queue and len(running) < jobs:
                worker = Worker(queue.pop(0), self.device, max(1, 2 * self.cores // jobs))
                self.workers[worker.pair] = worker
                running.append(worker)
            ready = wait([worker.pipe for worker in running], timeout=1)
            for worker in running:
                if worker.pipe in ready or time.monotonic() - worker.started > self.limit:
                    worker.warm = worker.receive(0)
                    if isinstance(worker.warm, Failure):
                        worker.stop()
            running = [worker for worker in running if worker.warm is None]

    def close(self) -> None:
        for worker in self.workers.values():
            worker.stop()
