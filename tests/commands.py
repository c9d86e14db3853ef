"""Fixtures for tests that run the `memopt` command, or the ResNet code behind it."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from memopt.cli import main

TESTS = Path(__file__).parent
COLOURS = {"blue": (20, 20, 230), "green": (20, 230, 20), "red": (230, 20, 20)}


@dataclass
class Result:
    code: int
    out: str
    err: str


class Cli:
    """Runs `memopt` in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *words):
        try:
            code = main([str(word) for word in words])
        except SystemExit as exit:
            code = exit.code
        return Result(code, *self.capsys.readouterr())

    def ok(self, *words):
        result = self(*words)
        assert result.code == 0, result.err
        return result

    def error(self, *words):
        """The one line that a refused command prints."""
        result = self(*words)
        assert result.code != 0
        (line,) = result.err.splitlines()
        return line

    def log(self, folder="checkpoints"):
        return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Commands write to the working directory, and set process-wide flags."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delenv("MEMOPT_TRACEBACK", raising=False)
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic
    yield
    cudnn.benchmark, cudnn.deterministic = before


@pytest.fixture(autouse=True)
def one_thread():
    """On networks this small, threads only wait for each other: up to ten times on a busy host."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def cli(capsys):
    return Cli(capsys)


@pytest.fixture
def python():
    """Runs another interpreter that finds this checkout and the test factories."""

    def run(*words):
        path = os.pathsep.join([str(TESTS.parent), str(TESTS), os.environ.get("PYTHONPATH", "")])
        env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": str(torch.get_num_threads())}
        command = [sys.executable, *map(str, words)]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)

    return run


@pytest.fixture
def photos(tmp_path):
    """Three classes that colour tells apart, with 8 training and 3 validation images each."""
    rng = np.random.default_rng(0)
    root = tmp_path / "photos"
    for split, count in (("train", 8), ("val", 3)):
        for name, colour in COLOURS.items():
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = colour + rng.integers(-20, 20, (20 + index, 24, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f"{index}.png")
    return root


@pytest.fixture
def quick(photos):
    """Flags for a run that takes milliseconds an epoch. Later flags override them."""
    return [
        *("--data", photos, "--image-size", 16, "--batch-size", 8, "--n-epochs", 2),
        *("--n-threads", 0, "--cudnn", "deterministic", "--net-type", "resnet.nets:tiny"),
    ]
