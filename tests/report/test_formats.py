"""A report as text, JSON and dot, and in a notebook."""

import dataclasses
import html.parser
import io
import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
from rich.console import Console

import memopt
from memopt.report import report as saving
from memopt.sizes import format_bytes


@pytest.mark.parametrize("has_rich", [True, False])
def test_text(report, hostile_name, has_rich, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    if not has_rich:
        monkeypatch.setitem(sys.modules, "rich", None)
    lines = str(report).splitlines()
    (measured,) = (line for line in lines if line.startswith("measured peak, allocated"))
    sizes = [format_bytes(side.allocated_bytes) for side in (report.eager, report.memopt)]
    assert 0 < measured.index(sizes[0]) < measured.index(sizes[1])
    assert any(line.startswith(hostile_name) for line in lines)
    assert any("─" in line for line in lines) == has_rich
    assert len(lines) < 50


def test_rich_prints_it_in_a_narrow_terminal(report):
    file = io.StringIO()
    Console(file=file, width=60).print(report)
    assert "optimizer state" in file.getvalue()


def test_json_comes_back_equal(report, tmp_path):
    report.save(tmp_path / "r.json")
    data = json.loads((tmp_path / "r.json").read_text())
    assert (data["format"], data["version"]) == ("memopt-report", 2)
    assert data["eager"]["predicted_bytes"] == sum(data["eager"]["categories"].values())
    assert memopt.Report.load(tmp_path / "r.json") == report


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<html>", "not a memopt report"),
        ("[]", "not a memopt report"),
        pytest.param("[" * 100_000, "not a memopt report", id="nested"),
        ('{"format": "other", "version": 1}', "not a memopt report"),
        ('{"format": "memopt-report", "version": 3}', "newer memopt"),
        ('{"format": "memopt-report", "version": 1}', "damaged"),
    ],
)
def test_loading_something_else(tmp_path, content, message):
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        memopt.Report.load(tmp_path / "r.json")


def places_in(data):
    """Each container with each of its keys; of a list, only the last item."""
    for key in list(data) if isinstance(data, dict) else range(len(data))[-1:]:
        yield data, key
        if isinstance(data[key], (dict, list)):
            yield from places_in(data[key])


def test_a_damaged_report_is_refused_or_shows_in_every_form(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rich", None)  # which is slow
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
    x, path = torch.ones(2, requires_grad=True), tmp_path / "r.json"
    memopt.profile(model, example_inputs=x, measure=False).save(path)
    data, refused = json.loads(path.read_text()), 0
    for holder, key in list(places_in(data)):
        sound = holder[key]
        for damage in (..., None, "\x1b\ud800", -1, 99, 2**63 - 1, 10**400, 0.5, [], {}):
            holder[key] = damage
            if damage is ...:
                del holder[key]
            path.write_text(json.dumps(data))
            if damage is ... and isinstance(holder, list):
                holder.append(sound)
            holder[key] = sound
            try:
                report = memopt.Report.load(path)
            except ValueError as error:
                refused += 1
                assert str(error).startswith(str(path)) and str(error).isprintable()
                continue
            shown = str(report), repr(report), *(each(report) for each in saving.WRITERS.values())
            assert b"\x1b" not in "".join(shown).encode()
    assert refused > 500


def test_a_report_without_its_parameters_is_refused(report, tmp_path):
    resident = {name: size for name, size in report.resident.items() if name != "parameters"}
    dataclasses.replace(report, resident=resident).save(tmp_path / "r.json")
    with pytest.raises(ValueError, match="resident lacks 'parameters'"):
        memopt.Report.load(tmp_path / "r.json")


def test_a_report_beyond_the_limit_is_not_read(tmp_path, monkeypatch):
    with (tmp_path / "r.json").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(ValueError, match="limit for a report, 256 MiB"):
        memopt.Report.load(tmp_path / "r.json")

    monkeypatch.setattr(saving, "MOST_BYTES", 4)
    reading, writing = os.pipe()
    with open(reading), open(writing, "wb", buffering=0) as endless:
        endless.write(b"[1, 2, 3")
        with pytest.raises(ValueError, match="limit for a report"):
            memopt.Report.load(f"/dev/fd/{reading}")


@pytest.mark.parametrize("suffix", saving.WRITERS)
def test_a_failed_save_leaves_the_old_file(report, suffix, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / f"r.{suffix}").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        report.save(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("budget", [np.int64(1 << 30), np.float32(0.5)])
def test_a_budget_of_numpys_is_saved(report, budget, tmp_path):
    changed = dataclasses.replace(report, setting=report.setting | {"budget": budget})
    changed.save(tmp_path / "r.json")
    assert str(memopt.Report.load(tmp_path / "r.json")) == str(changed)


@pytest.mark.parametrize("has_rich", [True, False])
def test_control_characters_are_written_out(report, has_rich, monkeypatch):
    if not has_rich:
        monkeypatch.setitem(sys.modules, "rich", None)
    name = "a\x1b[2J\x9b\r\u202e"
    report = dataclasses.replace(
        report,
        model=name,
        modules=tuple(row._replace(path=name, type=name) for row in report.modules),
        decisions=tuple(row._replace(what=name, why=name) for row in report.decisions),
        notes=(name,),
    )
    for text in (str(report), repr(report), saving.WRITERS["dot"](report)):
        assert text.replace("\n", "").isprintable() and "x1b[2J" in text


def test_an_unknown_suffix(report, tmp_path):
    with pytest.raises(ValueError, match=r"\.html, \.json or \.dot"):
        report.save(tmp_path / "r.pdf")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")
def test_dot_colours_by_buffer(report, hostile_name, tmp_path):
    report.save(tmp_path / "g.dot")
    drawn = subprocess.run(["dot", "-Tjson", tmp_path / "g.dot"], capture_output=True, check=True)
    graph, colours = json.loads(drawn.stdout), defaultdict(list)
    labels = [[op["text"] for op in node["_ldraw_"] if "text" in op] for node in graph["objects"]]
    for node, lines in zip(graph["objects"], labels):
        colours[lines[-1].partition(" at ")[2]].append(node["fillcolor"])
    assert set(colours.pop("")) == {"white"}
    assert all(len(set(each)) == 1 for each in colours.values())
    assert len({each[0] for each in colours.values()}) == len(colours) > 1
    assert max(map(len, colours.values())) > 1 and graph["edges"]
    assert any(lines[0].startswith(hostile_name) for lines in labels)


def test_a_notebook_gets_the_page_in_a_frame(report, tmp_path):
    tags = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(report._repr_html_())
    report.save(tmp_path / "r.html")
    ((tag, attributes),) = tags
    assert tag == "iframe" and attributes["srcdoc"] == (tmp_path / "r.html").read_text()
