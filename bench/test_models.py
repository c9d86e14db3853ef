"""Step memory and step time of memopt and its peers. docs/benchmarks.md gives the method."""

import statistics

import pytest

from bench import cases, recording
from bench.pool import Failure, Pool
from bench.recording import DEVICE

ROUNDS = 5 if DEVICE.type == "cuda" else 3


def pytest_generate_tests(metafunc):
    recording.parametrize(metafunc, cases.pairs, "cases", "contenders")


@pytest.fixture(scope="module")
def pool(request):
    option = request.config.getoption
    pairs = [
        item.callspec.params["pair"]
        for item in request.session.items
        if "pool" in item.fixturenames
    ]
    pool = Pool(pairs, DEVICE, option("jobs"), option("time_limit"), not option("warm_caches"))
    yield pool
    pool.close()


def measure(worker, benchmark):
    if isinstance(worker.warm, Failure):
        raise worker.warm
    memory, seconds = worker.ask("memory"), []
    # pytest-benchmark shows the time of a round. The row has that of a step, as the worker saw it.
    benchmark.pedantic(lambda: seconds.append(worker.ask("seconds")), rounds=ROUNDS)
    spread = {"fastest_seconds": min(seconds), "slowest_seconds": max(seconds)}
    return worker.warm | memory | {"seconds": statistics.median(seconds)} | spread


@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")  # by a pair that failed
def test_step(pair, pool, benchmark, pytestconfig):
    benchmark.group, worker = pair.case, pool.take(pair)
    try:
        row = measure(worker, benchmark) | {"warm_ups_at_once": pool.jobs, "cold": pool.cold}
    except Failure as failure:
        row = {"error": str(failure)}
    finally:
        worker.stop()
    benchmark.extra_info.update(row)
    recording.record(pytestconfig, pair, row)
