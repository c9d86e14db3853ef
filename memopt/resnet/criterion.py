"""The loss."""

import torch.nn.functional as F
from torch import Tensor, nn


class PixelCrossEntropy(nn.CrossEntropyLoss):
    """The mean over labelled pixels. A batch with none gives 0, where PyTorch's gives NaN."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        total = F.cross_entropy(input, target, ignore_index=self.ignore_index, reduction="sum")
        return total / (target != self.ignore_index).sum().clamp(min=1)


def make_criterion(dense: bool, ignore_label: int) -> nn.CrossEntropyLoss:
    return PixelCrossEntropy(ignore_index=ignore_label) if dense else nn.CrossEntropyLoss()
