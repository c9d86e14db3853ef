"""`make demo`: train a ResNet-50 with and without memopt, and compare what was measured.

On a GPU it then fine-tunes a language model under a cap that is smaller than the weights.
"""

import copy
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import memopt
from bench import verdicts
from bench.cases import Pair
from bench.contenders import checkpoint_blocks
from bench.jobs import LOOPS
from bench.loop import LoopTrial
from bench.pool import alone
from bench.rows import Row
from memopt import host_memory
from memopt.report import meter
from memopt.sizes import format_bytes

_FINE_TUNE_HOST_BYTES = 16 << 30  # 8.2 GiB of weights, gradients and state, and parked tensors
_FINE_TUNE_SECONDS = 900


class Result(NamedTuple):
    usage: meter.Usage
    seconds: float
    losses: list[float]
    gradients: torch.Tensor  # of the first step


class Job:
    """One batch of random images, and how to train on it."""

    def __init__(self) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.batch, self.mixed = 16, False
        if self.device.type == "cuda":
            self.mixed = torch.cuda.is_bf16_supported(including_emulation=False)
            # Eager in fp32 takes 84 MiB an image.
            room = torch.cuda.mem_get_info()[0] // (128 << 20)
            self.batch = max(8, min(256, room // 8 * 8))
        self.layout = torch.channels_last if self.mixed else torch.contiguous_format
        images = torch.randn(self.batch, 3, 224, 224, device=self.device)
        self.images = images.contiguous(memory_format=self.layout)
        self.labels = torch.randint(1000, (self.batch,), device=self.device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.mixed)

    def loss(self, model: nn.Module) -> torch.Tensor:
        with self.autocast():
            return F.cross_entropy(model(self.images), self.labels)

    def train(self, model: nn.Module) -> Result:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        losses = []

        def step() -> None:
            loss = self.loss(model)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())

        base = meter.at_rest(self.device)
        self.loss(model).backward()
        gradients = take_gradients(model)
        usage = meter.peak(step, self.device).above(base)
        seconds = meter.median_seconds(step, self.device)
        return Result(usage, seconds, [loss.item() for loss in losses], gradients)

    def exact_gradients(self, model: nn.Module) -> torch.Tensor:
        """In float64, block by block, so that it fits wherever the demo does."""
        model = copy.deepcopy(model).double()
        checkpoint_blocks(model, ["Bottleneck"])
        F.cross_entropy(model(self.images.double()), self.labels).backward()
        return take_gradients(model)


def take_gradients(model: nn.Module) -> torch.Tensor:
    gradients = [p.grad.cpu().flatten() for p in model.parameters() if p.grad is not None]
    model.zero_grad()
    return torch.cat(gradients).double()


def resnet50() -> nn.Module:
    model = memopt.resnet.build("resnet", "imagenet", 50)
    # Branches start small, as after training. At full scale, rounding alone changes a fresh
    # network's bf16 gradients by more than their size, and no comparison would mean anything.
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(parameter, 0.1)
    return model


def distance(gradients: torch.Tensor, reference: torch.Tensor) -> float:
    return float((gradients - reference).norm() / reference.norm())


def row(name: str, left: str, right: str, ratio: float | None = None) -> None:
    print(f"{name:22}{left:>14}{right:>14}{'' if ratio is None else f'{ratio:9.2f}x'}")


def show(eager: Result, ours: Result) -> None:
    print()
    row("", "eager", "memopt")
    for name, before, after in zip(("step memory", "reserved"), eager.usage, ours.usage):
        if before and after:
            row(name, format_bytes(before), format_bytes(after), after / before)
    times = (f"{each.seconds * 1e3:.1f} ms" for each in (eager, ours))
    row("step time", next(times), next(times), ours.seconds / eager.seconds)
    for index in (0, len(eager.losses) - 1):
        row(f"loss at step {index + 1}", f"{eager.losses[index]:.4f}", f"{ours.losses[index]:.4f}")


def train_resnet(job: Job) -> None:
    precision = "bf16 autocast" if job.mixed else "float32"
    print(f"ResNet-50, batch {job.batch}, {precision}, on {meter.device_name(job.device)}")
    initial = resnet50().to(job.device, memory_format=job.layout)  # type: ignore[call-overload]

    print("Finding the exact gradients, in float64 ...", flush=True)
    exact = job.exact_gradients(initial)
    print("Training eagerly ...", flush=True)
    eager = job.train(copy.deepcopy(initial))
    print("Optimizing ...", end=" ", flush=True)
    started = time.perf_counter()
    with job.autocast():
        model = memopt.optimize(initial, job.images.shape)
    print(f"{time.perf_counter() - started:.0f} s\nTraining with memopt ...", flush=True)
    ours = job.train(model)

    show(eager, ours)
    errors = [distance(each.gradients, exact) for each in (eager, ours)]
    print(f"{'gradient error':22}{errors[0]:14.1e}{errors[1]:14.1e}   against float64")
    print(f"\nThe two gradients differ by {distance(ours.gradients, eager.gradients):.1e}.")


def fine_tune(device: torch.device, method: str) -> list[str]:
    """Run the loop eagerly and under the method's cap. Returns what went wrong under the cap."""
    print(f"\n{LOOPS['demo'].title}, with AdamW and random weights")
    rows = []
    for each, words in (("eager", "eagerly"), (method, f'with memory="{method[4:]}"')):
        print(f"Fine-tuning {words} ...", flush=True)
        pair = Pair("demo", each)
        figures = alone(LoopTrial, pair, device, cold=False, limit=_FINE_TUNE_SECONDS)
        rows.append(pair._asdict() | {"kind": "loop"} | figures)
        if "error" in figures:
            print(f"  It stopped: {figures['error']}")
    lines: dict[str, Callable[[Row], str]] = {
        "weights": lambda each: format_bytes(each["weight_bytes"]),
        "all that was reserved": lambda each: format_bytes(each["reserved_bytes"]),
        "step time": lambda each: f"{each['seconds'] * 1e3:.0f} ms",
        "first loss": lambda each: f"{each['losses'][0]:.4f}",
        "last loss": lambda each: f"{each['losses'][-1]:.4f}",
    }
    print()
    row("", "eager", "memopt")
    for name, read in lines.items():
        left, right = ("-" if "error" in each else read(each) for each in rows)
        row(name, left, right)
    eager, ours = rows
    return verdicts.faults(ours, None if "error" in eager else eager)


def main() -> None:
    torch.manual_seed(0)
    job = Job()
    device, has_bf16 = job.device, job.mixed
    train_resnet(job)
    del job
    meter.at_rest(device)  # leaves the card to the language model
    if device.type == "cpu":
        print("The fused kernels need a GPU. On a CPU memopt saves memory, and may cost time.")
        print("With a GPU, this demo also fine-tunes a language model under a cap.")
    elif not has_bf16 or host_memory.available() < _FINE_TUNE_HOST_BYTES:
        needed = format_bytes(_FINE_TUNE_HOST_BYTES)
        print(f"\nFine-tuning is left out: it needs bf16 on the card, and {needed} on the host.")
    elif faults := fine_tune(device, LOOPS["demo"].methods.split()[-1]):
        raise SystemExit(f"Fine-tuning under the cap failed: {'; '.join(faults)}")


if __name__ == "__main__":
    main()
