"""Give each trial a process of its own, since allocators and compilers keep state.

Trials of one step warm up side by side, a wave at a time, and are then timed on an idle card.
"""

import functools
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from bench.cases import Pair
from bench.rows import Row
from bench.trial import Trial

_GIB = 1 << 30
_ANSWER_SECONDS, _GRACE_SECONDS = 300, 5
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")

MakeTrial = Callable[[Pair, torch.device], Any]  # its `first()` starts the row


class Failure(Exception):
    """Why a pair has no figures."""


@functools.cache
def _context() -> Any:
    """Workers are forked from a process that has done the slow imports, and never touched CUDA."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.pool", "torchvision"])
    return context


def _serve(
    make: Callable[[], Any], compile_threads: int, caches: str | None, pipe: Connection
) -> None:
    """Start the trial, and then answer calls of its methods by name, until the pipe closes."""
    from torch._inductor import config

    config.compile_threads = compile_threads
    if caches is not None:
        os.environ.update({name: os.path.join(caches, name) for name in _CACHES})
    try:
        trial = make()
        if isinstance(trial, Trial) and trial.device.type == "cuda":
            torch.set_num_threads(1)  # OpenMP's threads spin while they wait, on the others' cores
        pipe.send(trial.first())
        while True:
            pipe.send(getattr(trial, pipe.recv())())
    except EOFError:  # it is not needed any more
        pass
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        pipe.send(Failure(f"{type(error).__name__}: {cause}"))


class Worker:
    def __init__(
        self, kind: MakeTrial, pair: Pair, device: torch.device, compile_threads: int, cold: bool
    ) -> None:
        """A `cold` one starts with the compilers' caches empty."""
        context = _context()
        self.pair, self.started = pair, time.monotonic()
        self.pipe, theirs = context.Pipe()
        self.caches = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        make, caches = functools.partial(kind, pair, device), self.caches.name if cold else None
        self.process = context.Process(target=_serve, args=(make, compile_threads, caches, theirs))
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

    def stop(self, grace_seconds: float = 0) -> None:
        """One that is killed leaves its libraries' semaphores behind, and Python warns of those."""
        self.pipe.close()
        self.process.join(grace_seconds)
        self.process.kill()
        self.process.join()
        self.caches.cleanup()


def alone(kind: MakeTrial, pair: Pair, device: torch.device, cold: bool, limit: float) -> Row:
    """The figures of a trial that has the machine to itself, or else its error."""
    worker = Worker(kind, pair, device, len(os.sched_getaffinity(0)), cold)
    try:
        answer = worker.receive(limit)
    finally:
        worker.stop(_GRACE_SECONDS)
    return {"error": str(answer)} if isinstance(answer, Failure) else answer


def _may_be_crowding(warm: object) -> bool:
    """On a full card, CUDA's libraries fail with errors of their own."""
    return isinstance(warm, Failure) and bool(
        re.search("OutOfMemory|CUDNN_|CUBLAS_|CUDA", str(warm))
    )


class Pool:
    def __init__(
        self,
        pairs: Sequence[Pair],
        device: torch.device,
        jobs: int | None,
        limit: float,
        cold: bool,
    ) -> None:
        """`limit` is the seconds that one warm-up may take."""
        self.pending, self.device, self.limit, self.cold = list(pairs), device, limit, cold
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
                threads = max(1, 2 * self.cores // jobs)
                worker = Worker(Trial, queue.pop(0), self.device, threads, self.cold)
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
