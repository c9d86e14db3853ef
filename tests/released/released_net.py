"""The factory of the released checkpoint."""

from torch import nn


def tiny(num_classes):
    layers = nn.Conv2d(3, 2, 4, 4), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, num_classes))
