"""Small factories for `net_type`."""

import random

import numpy as np
from torch import nn


def _body():
    return [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def tiny(num_classes):
    return nn.Sequential(*_body(), nn.Linear(8, num_classes))


def from_options(options):
    return nn.Sequential(*_body(), nn.Linear(8, options.depth), nn.Linear(options.depth, 2))


def two_outputs():
    return nn.Sequential(*_body(), nn.Linear(8, 2, bias=False), nn.Identity())


def softmax_last():
    return nn.Sequential(*_body(), nn.Linear(8, 3), nn.Softmax(1))


def broken():
    return {}["weights"]


def greyscale():
    return nn.Conv2d(1, 3, 1)


def frozen(num_classes):
    return tiny(num_classes).requires_grad_(False)


built = nn.Tanh()  # has no weights: drawing them on import would shift a seeded run


def not_a_module():
    return "net"


class Jitter(nn.Module):
    def forward(self, x):
        return x * (1 + (random.random() + np.random.rand()) / 10) if self.training else x


def noisy(num_classes):
    """Draws from every random stream that a checkpoint holds."""
    return nn.Sequential(*_body(), nn.Dropout(0.2), Jitter(), nn.Linear(8, num_classes))


def linear(num_classes):
    """No batch statistics, so that splitting a batch changes nothing."""
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))


def per_pixel(num_classes):
    return nn.Conv2d(3, num_classes, 1)
