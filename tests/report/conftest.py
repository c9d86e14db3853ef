"""Small models, and a report that several tests read."""

import pytest
import torch
from torch import nn

import memopt


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x):
        return torch.relu(x + self.norm(self.conv(x)))


def convnet(depth=4, width=16):
    blocks = (Block(width) for _ in range(depth))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(width, 10)
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), *blocks, *head)


def mlp(depth=3, width=64):
    layers = (layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh()))
    return nn.Sequential(*layers)


@pytest.fixture(name="convnet")
def convnet_fixture(device):
    return convnet().to(device)


@pytest.fixture(name="mlp")
def mlp_fixture(device):
    return mlp().to(device)


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 2048}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, use_cache=False
    )
    return transformers.LlamaForCausalLM(config)


@pytest.fixture(scope="session")
def hostile_name():
    return '</script><img src=x onerror="injected=1">[/bold]\\$title'


@pytest.fixture(scope="session")
def report(hostile_name):
    """Measured on the CPU, and loose enough to keep its arena."""
    model = nn.Sequential()
    model.add_module(hostile_name, convnet(depth=6))
    options = {"budget": "1GiB", "sharing": "module_type", "kernels": "torch"}
    return memopt.profile(model, (16, 3, 32, 32), optimizer=torch.optim.Adam, **options)
