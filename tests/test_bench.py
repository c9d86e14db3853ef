"""The benchmark suite's own workings. Nothing here judges a time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from bench import cases, publish, rows, tables
from bench.test_models import DEVICE
from memopt.report.meter import device_name

ROOT = Path(__file__).parents[1]
MIB = 1 << 20


def row(case, contender, mib, ms, **more):
    figures = {"allocated_bytes": mib * MIB, "reserved_bytes": (mib + 7) * MIB, "setup_seconds": 3}
    figures |= dict.fromkeys(("seconds", "fastest_seconds", "slowest_seconds"), ms / 1e3)
    setting = {"card": "Card", "date": "2026-01-01", "versions": {"torch": "2"}, "batch": 8}
    return {"case": case, "contender": contender} | setting | figures | more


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

    run.unlink()
    publish.main(["--docs"], tmp_path)
    assert (page.read_text(), page.with_suffix(".svg").read_text()) == (text, image)


def test_the_manual_shows_the_committed_rows():
    kept, page = ROOT / "bench" / "rows.json", (ROOT / "docs" / "benchmarks.md").read_text()
    results = page.partition(publish.START)[2].partition(publish.END)[0]
    if kept.exists():
        assert "\n\n".join(tables.sections(publish.one_card(rows.load(kept), None))) in results
    else:
        assert not results.strip()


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
    command += options.split()
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    kept, eager = rows.load(file)
    assert kept == done and eager["contender"] == "eager" and eager["batch"] == 2
    assert eager["allocated_bytes"] > 0 < eager["seconds"] and eager["versions"]["torch"]
