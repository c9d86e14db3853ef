"""The progress bar, in a terminal and in a log."""

import pytest
from torch.utils.data import DataLoader

from memopt.terminal import tracked


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)


def described_steps(**options):
    """Take three steps, and return those after which a description was asked for."""
    taken, asked = [], []

    def describe():
        asked.append(taken[-1])
        return f"step {taken[-1]}"

    for step in tracked(DataLoader([1, 2, 3], None), "Title", describe, **options):
        taken.append(step)
    assert taken == [1, 2, 3]
    return asked


@pytest.mark.parametrize("where", ["a log", "another rank's terminal"])
def test_nothing_is_drawn(request, capsys, where):
    if where != "a log":
        request.getfixturevalue("terminal")
    assert not described_steps(shown=where == "a log")
    assert capsys.readouterr() == ("", "")


def test_a_bar_is_redrawn_seldom(terminal, capsys, monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 100.0)
    assert described_steps() == [1]
    out, err = capsys.readouterr()
    assert not out and "Title" in err and "step 1" in err
