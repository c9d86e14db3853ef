"""All the memory, and the time, of whole training loops. docs/benchmarks.md gives the method."""

from bench import cases, recording
from bench.loop import LoopTrial
from bench.pool import alone


def pytest_generate_tests(metafunc):
    recording.parametrize(metafunc, cases.loop_pairs, "loops", "methods")


def test_loop(pair, pytestconfig):
    cold, limit = not pytestconfig.getoption("warm_caches"), pytestconfig.getoption("time_limit")
    figures = alone(LoopTrial, pair, recording.DEVICE, cold, limit)
    row = {"kind": "loop", "cold": cold} | figures
    recording.record(pytestconfig, pair, row)
