"""The benchmark suite's own workings. Nothing here judges a time."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import cases, demo, methods, publish, rows, verdicts
from bench.jobs import LOOPS
from bench.recording import DEVICE
from memopt.report.meter import device_name

ROOT = Path(__file__).parents[1]
MIB = 1 << 20


def row(case, contender, mib, ms, **more):
    figures = {"allocated_bytes": mib * MIB, "reserved_bytes": (mib + 7) * MIB, "setup_seconds": 3}
    figures |= dict.fromkeys(("seconds", "fastest_seconds", "slowest_seconds"), ms / 1e3)
    figures |= {"loss": 2.0, "gradient_norm": 1.0}
    setting = {"card": "Card", "date": "2026-01-01", "versions": {"torch": "2"}, "batch": 8}
    return {"case": case, "contender": contender} | setting | figures | more


def loop(method, gib, ms, **more):
    figures = {"kind": "loop", "cold": True, "losses": [3.0, 2.0], "norms": [1.0, 0.5]}
    figures |= {
        "resident_bytes": 1024 * MIB,
        "host_bytes": 0,
        "planned_calls": 2,
        "eager_calls": {},
    }
    return row("chat-lora", method, gib * 1024, ms, **figures | more)


ROWS = [
    row("resnet50", "memopt@0.5", 500, 80),
    row("resnet50", "eager", 1000, 100),
    row("resnet50", "compile@0.5", 400, 70),
    row("resnet50", "memopt@min", 100, 150),
    row("resnet50", "unshared@0.5", 480, 81),
    row("resnet50", "memopt@0.25", 0, 0, error="BudgetError: too small"),
    row("alexnet", "eager", 300, 10, resident_bytes=100 * MIB, all_tensors_bytes=700 * MIB),
    row("alexnet", "memopt", 100, 9),
    row("gpt2", "memopt", 1, 1),
    row("resnet50", "eager", 1, 1, card="Other"),
    loop("memopt@2GiB", 3, 80),
    loop("cap@3GiB", 2, 300),
    loop("cap@2GiB", 2, 300),
    loop("eager", 0, 0, error="OutOfMemoryError: full"),
    loop("liger+checkpoint", 6, 200),
]


def test_pairs_are_selected_with_compile_last():
    found = cases.pairs("inference,gpt2:2", "compile*,eager")
    assert [pair.contender for pair in found] == ["eager"] * 4 + ["compile"] * 3
    assert found[3].case == "gpt2:2"


@pytest.mark.parametrize(
    ("case", "contender", "message"),
    [
        ("resnet49", "eager", "unknown case"),
        ("resnet50:0", "eager", "unknown case"),
        ("resnet50", "lazy", "unknown contender"),
        ("resnet50", "compile@min", "bad budget"),
        ("resnet50", "memopt@2", "bad budget"),
    ],
)
def test_bad_selections(case, contender, message):
    with pytest.raises(ValueError, match=message):
        cases.pairs(case, contender)


def test_the_manual_is_redrawn_from_the_kept_rows(tmp_path):
    page, run = tmp_path / "docs" / "benchmarks.md", tmp_path / "run.json"
    page.parent.mkdir()
    page.write_text(f"before\n{publish.START}\nstale\n{publish.END}\nafter\n")
    (tmp_path / "README.md").write_text(page.read_text())
    rows.add(run, [row("resnet50", "memopt@0.5", 999, 999)])
    rows.add(run, ROWS)
    publish.main([str(run), "--docs"], tmp_path)
    text, image = page.read_text(), page.with_suffix(".svg").read_text()

    assert text.startswith("before\n") and text.endswith("after\n") and "stale" not in text
    assert (
        "| resnet50 | 8 | 1000, 100.0 | 0.40 / 0.70 | 0.50 / 0.80 | too small | 0.10 / 1.50 |"
        in text
    )
    assert "| memopt@0.5 | compile@0.5 is smaller and faster |" in text
    assert "| memopt@min | slower than eager |" in text
    assert "| resnet50 | 0.5 | none | 480 | 487 | 81.0 |" in text
    assert "| alexnet | memopt | 8 | 200 | 75% | 50% | 15% |" in text
    assert "gpt2" not in text and "999" not in text
    assert "compile@0.5 (0.40 / 0.70) is faster than all of memopt's rows" in text
    assert "| memopt@2GiB | 3.0 | 80 | 0 | 3 | liger+checkpoint |" in text
    assert "| eager | does not fit |" in text and "| cap@2GiB | failed |" in text
    assert "| cap@3GiB | 1.50 times the time of liger+checkpoint |" in text
    assert '`budget="2GiB"` | 3.0 / 80 | 6.0 / 200 |' in (tmp_path / "README.md").read_text()

    run.unlink()
    publish.main(["--docs"], tmp_path)
    assert (page.read_text(), page.with_suffix(".svg").read_text()) == (text, image)


def test_a_time_stays_a_ratio_to_eager_in_its_own_run(tmp_path, capsys):
    files = [tmp_path / f"{number}.json" for number in range(3)]
    rows.add(files[0], ROWS[:3])
    rows.add(
        files[1], [row("resnet50", "memopt@0.5", 500, 40), row("resnet50", "eager", 1000, 200)]
    )
    rows.add(files[2], [row("resnet50", "eager", 1000, 400)])
    publish.main(list(map(str, files)))
    assert "| resnet50 | 8 | 1000, 400.0 | 0.40 / 0.70 | 0.50 / 0.20 |" in capsys.readouterr().out


def test_the_manual_shows_the_committed_rows():
    results = publish.one_card(rows.load(ROOT / "bench" / "rows.json"), None)
    assert publish.results_text(*results) in (ROOT / "docs" / "benchmarks.md").read_text()
    assert publish.headlines(*results) in (ROOT / "README.md").read_text()


def test_rows_of_version_1_load(tmp_path, capsys):
    file = tmp_path / "rows.json"
    file.write_text(json.dumps({"format": "memopt-bench", "version": 1, "rows": ROWS[:2]}))
    publish.main([str(file)])
    assert "| resnet50 | 8 | 1000, 100.0 | 0.50 / 0.80 |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ours", "fault"),
    [
        (row("resnet50", "memopt@0.5", 505, 80), None),
        (row("resnet50", "memopt@0.5", 520, 80), "4% above its budget"),
        (row("resnet50", "compile@0.5", 900, 80, loss=2.02), None),
        (row("resnet50", "memopt", 500, 80, loss=2.02), "its loss is 2.02, and eager's is 2"),
        (row("resnet50", "memopt", 500, 80, gradient_norm=math.nan), "norm is not finite"),
        (loop("memopt@2GiB", 3, 80), None),
        (loop("memopt@2GiB", 4, 80), "50% above its budget"),
        (loop("memopt@0.25", 4, 80), "50% above its budget"),
        (loop("cap@3GiB", 3, 80), "above its cap"),
        (loop("memopt", 3, 80, norms=[1.0, 0.25]), "its gradient norm is 0.25"),
        (loop("liger", 3, 80, losses=[3.0, 3.0]), "its loss is 3"),
        (loop("memopt", 3, 80, eager_calls={"a hook": 1}), "ran eagerly"),
    ],
)
def test_a_row_fails_above_its_budget_or_with_other_numbers(ours, fault):
    eager = loop("eager", 9, 100) if rows.is_loop(ours) else ROWS[1]
    found = verdicts.faults(ours, eager)
    assert [fault in each for each in found] == [True] * (fault is not None), found


@pytest.mark.parametrize("method", ["lazy", "cap", "cap@0.5", "memopt@2", "liger@1+checkpoint"])
def test_bad_methods(method):
    with pytest.raises(ValueError):
        cases.loop_pairs("demo", method)


def test_every_loop_has_a_peer_that_runs_first():
    firsts = {pair.case: pair.contender for pair in reversed(cases.loop_pairs("all", None))}
    assert firsts.keys() == LOOPS.keys() and not any(map(methods.is_ours, firsts.values()))


def test_the_demos_fine_tune_keeps_its_cap_and_eagers_numbers(monkeypatch, capsys):
    monkeypatch.setattr(demo, "alone", lambda kind, pair, device, **_: kind(pair, device).first())
    assert demo.fine_tune(torch.device("cpu"), "cap@12MiB") == []
    assert "all that was reserved" in capsys.readouterr().out


def test_a_file_that_holds_no_rows(tmp_path, capsys):
    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(SystemExit):
        publish.main([str(tmp_path / "other.json")])
    assert "does not hold rows" in capsys.readouterr().err


def test_the_suite_measures_and_resumes(tmp_path):
    file = tmp_path / "rows.json"
    done = row("alexnet:2/inference", "checkpoint", 1, 1, card=device_name(DEVICE))
    rows.add(file, [done])
    options = (
        "--cases alexnet:2/inference --contenders eager,checkpoint --resume -p no:cacheprovider"
    )
    command = [sys.executable, "-m", "pytest", "bench/test_models.py", f"--rows={file}"]
    command += [*options.split(), "bench/test_loops.py", "--loops=volume", "--methods=eager"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    kept, eager, whole = rows.load(file)
    assert kept == done and eager["contender"] == "eager" and eager["batch"] == 2
    assert eager["allocated_bytes"] > 0 < eager["seconds"] and eager["versions"]["torch"]
    assert eager["cold"] and whole["cold"] and whole["losses"][-1] < whole["losses"][0]
