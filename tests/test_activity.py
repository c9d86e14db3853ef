"""What set-up says of itself."""

import io
import logging
import sys
import time

import pytest
import torch
from torch import nn

import memopt
from memopt import activity


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_logger_hears_of_each_stage(monkeypatch):
    handler = logging.StreamHandler(log := io.StringIO())
    monkeypatch.setattr(activity.logger, "handlers", [handler])
    activity.logger.setLevel(logging.INFO)
    try:
        memopt.optimize(nn.Linear(4, 4))(torch.ones(2, 4))
    finally:
        activity.logger.setLevel(logging.NOTSET)
    stages = [line.split()[0] for line in log.getvalue().splitlines()]
    assert stages == ["tracing", "tracing", "fusing", "searching", "planned", "compiling"]


@pytest.mark.parametrize(
    ("stream", "quiet_seconds", "drawn"),
    [(Terminal, 0, True), (Terminal, 60, False), (io.StringIO, 0, False)],
)
def test_a_slow_stage_draws_a_line_on_a_terminal(monkeypatch, stream, quiet_seconds, drawn):
    stream, deadline = stream(), time.monotonic() + (30 if drawn else 0.1)
    for name in ("stderr", "__stderr__"):
        monkeypatch.setattr(sys, name, stream)
    monkeypatch.setattr(activity, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(activity, "_REDRAW_SECONDS", 0.01)
    with activity.doing("outer"), activity.doing("tracing \x1b[2J"):
        while "tracing" not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    lines = [line for line in stream.getvalue().split("\r") if line]
    assert bool(lines) == drawn
    if drawn:
        assert any(line.endswith(r" s): tracing \x1b[2J") for line in lines)
        assert lines[-1].isspace()
