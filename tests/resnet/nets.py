"""Small factories for `net_type`."""

import random

import numpy as np
import torch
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


class Spoiler(nn.Module):
    """Overflows a statistic that the output does not show, or else the output when testing."""

    def __init__(self, statistic):
        super().__init__()
        self.statistic = statistic
        self.register_buffer("running_var", torch.ones(1))

    def forward(self, x):
        if self.statistic:
            self.running_var *= 1e30
        return x if self.training or self.statistic else x * torch.inf


def bad_statistic(num_classes):
    return nn.Sequential(Spoiler(statistic=True), *linear(num_classes))


def bad_when_testing(num_classes):
    return nn.Sequential(Spoiler(statistic=False), *linear(num_classes))


def with_infinite_mask(num_classes):
    net = tiny(num_classes)
    net.register_buffer("mask", torch.tensor([0, -torch.inf]))
    return net
