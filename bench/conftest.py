"""The options of bench/test_models.py and bench/test_loops.py."""

from pathlib import Path


def pytest_addoption(parser):
    add = parser.getgroup("memopt's benchmark suite").addoption
    add(
        "--cases",
        default="training,inference,optimize-net",
        help="WORKLOAD[:BATCH][/inference] or a group, with commas (default: %(default)s)",
    )
    add("--contenders", help="NAME[@BUDGET] or PREFIX*, with commas (default: each case's own)")
    add("--loops", default="all", help="whole loops, with commas (default: %(default)s)")
    add("--methods", help="for those: NAME[@VALUE], joined by +, or PREFIX*, with commas")
    add(
        "--rows",
        type=Path,
        default=Path(".benchmarks/rows.json"),
        help="the file that rows are added to as they finish (default: %(default)s)",
    )
    add("--resume", action="store_true", help="leave out pairs that the file has figures for")
    add("--jobs", type=int, help="warm-ups at a time; 1 gives true set-up times")
    add("--warm-caches", action="store_true", help="keep the compilers' caches, which is quicker")
    add(
        "--time-limit",
        "--warm-up-limit",
        type=float,
        default=600,
        help="seconds for a step's warm-up, or for a loop (default: %(default)s)",
    )
