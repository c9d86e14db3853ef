"""The contributors' page prints what it shows."""

import pathlib
import re
from unittest import mock

import torch
from compare import assert_matches_eager, library_calls
from torch import nn

import memopt
from memopt.ops.base.registry import RULES

PAGE = (pathlib.Path(__file__).parents[1] / "docs" / "contributing.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_tour_and_the_new_operator(capsys):
    with mock.patch.dict(RULES):
        exec("".join(blocks("python")), {"memopt": memopt, "torch": torch, "nn": nn})
        ours = assert_matches_eager(nn.Hardshrink(), torch.randn(8, 8))
    assert "hardshrink" not in library_calls(ours)
    printed = capsys.readouterr().out
    assert [line for line in "".join(blocks("text")).splitlines() if line not in printed] == []
