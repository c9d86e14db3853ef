"""Running scores, kept on the device so that a step need not wait for them."""

import sys
from typing import Any

import torch
from torch import Tensor

_FIGURES = {
    "loss": "loss {:.3f}",
    "top1": "top-1 {:.2f}%",
    "top5": "top-5 {:.2f}%",
    "mean_iou": "mean IoU {:.2f}%",
    "images_per_second": "{:.0f} img/s",
}


class Tally:
    """Loss and accuracy over every labelled image, or pixel."""

    def __init__(self, ignore_index: int, device: torch.device) -> None:
        self.ignore_index = ignore_index
        self.sums = torch.zeros(4, dtype=torch.float64, device=device)  # count, loss, top 1, top 5
        self.counters = [self.sums]  # what several processes add up

    @torch.no_grad()
    def add(self, scores: Tensor, targets: Tensor, mean_loss: Tensor) -> None:
        labelled = targets != self.ignore_index
        count = labelled.sum()
        guesses = scores.topk(min(5, scores.shape[1]), dim=1).indices
        hits = (guesses == targets.unsqueeze(1)) & labelled.unsqueeze(1)
        loss = torch.where(count > 0, mean_loss.double() * count, 0)
        self.sums += torch.stack([count, loss, hits[:, 0].sum(), hits.sum()])

    def read(self) -> dict[str, float]:
        """The loss, and accuracies as percentages; nothing while nothing has been counted."""
        count, loss, top1, top5 = self.sums.tolist()
        if not count:
            return {}
        return {"loss": loss / count, "top1": 100 * top1 / count, "top5": 100 * top5 / count}


class PixelTally(Tally):
    """Adds the mean intersection over union, of the classes that occur or are predicted."""

    def __init__(self, ignore_index: int, device: torch.device, n_classes: int) -> None:
        super().__init__(ignore_index, device)
        self.n_classes = n_classes
        self.areas = torch.zeros(3, n_classes, dtype=torch.int64, device=device)
        self.counters.append(self.areas)

    @torch.no_grad()
    def add(self, scores: Tensor, targets: Tensor, mean_loss: Tensor) -> None:
        super().add(scores, targets, mean_loss)
        labelled = targets != self.ignore_index
        guessed, actual = scores.argmax(1)[labelled], targets[labelled]
        for area, labels in zip(self.areas, (actual[guessed == actual], guessed, actual)):
            area += labels.bincount(minlength=self.n_classes)[: self.n_classes]

    def read(self) -> dict[str, float]:
        if not (scores := super().read()):
            return {}
        both, guessed, actual = self.areas.double()
        return scores | {"mean_iou": 100 * (both / (guessed + actual - both)).nanmean().item()}


def describe(figures: dict[str, Any], gap: str = "  ") -> str:
    parts = [form.format(figures[name]) for name, form in _FIGURES.items() if name in figures]
    if figures.get("peak_memory_bytes") is not None:
        parts.append(f"peak {figures['peak_memory_bytes'] / 2**20:.0f} MiB")
    return gap.join(parts)


def peak_memory(device: torch.device) -> int | None:
    """Bytes allocated on the GPU since the last reset, or resident in the process's lifetime."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
