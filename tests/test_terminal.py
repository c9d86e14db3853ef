"""The progress display, in a terminal and in a log."""

import sys

import pytest

from memopt.terminal import progress


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)


def described_steps(**options):
    """Take three steps, and return those that were asked for a description."""
    asked = []
    with progress("Title", 3, **options) as advance:
        for done in (1, 2, 3):
            advance(done, lambda done=done: asked.append(done) or f"step {done}")
    return asked


@pytest.mark.parametrize(
    ("plain", "expected"),
    [("", ""), ("{}\n", "step 1\nstep 2\nstep 3\n"), ("\r{}", "\rstep 1\rstep 2\rstep 3\n")],
)
@pytest.mark.parametrize("where", ["a log", "a terminal without rich"])
def test_plain_lines(request, capsys, monkeypatch, where, plain, expected):
    if where != "a log":
        request.getfixturevalue("terminal")
        monkeypatch.setitem(sys.modules, "rich", None)
    assert bool(described_steps(plain=plain)) == bool(plain)
    assert capsys.readouterr() == ("", expected)


@pytest.mark.parametrize(("spinner", "drawn"), [(False, [1]), (True, [1, 2, 3])])
def test_a_bar_is_redrawn_seldom_and_a_spinner_at_each_step(
    terminal, capsys, monkeypatch, spinner, drawn
):
    monkeypatch.setattr("time.monotonic", lambda: 100.0)
    assert described_steps(plain="plain", spinner=spinner) == drawn
    out, err = capsys.readouterr()
    assert not out and "plain" not in err and f"step {drawn[-1]}" in err
