"""What the benchmarks of steps and of loops share: choosing pairs, and keeping their rows."""

import datetime
from collections.abc import Callable

import pytest
import torch

from bench import rows, verdicts
from bench.cases import Pair
from memopt.report.meter import device_name

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _measured(config: pytest.Config) -> dict[Pair, rows.Row]:
    """The rows so far that have figures for this card."""
    path = config.getoption("rows")
    found = rows.load(path) if path.exists() else []
    ours = (row for row in found if row["card"] == device_name(DEVICE) and "error" not in row)
    return {Pair(row["case"], row["contender"]): row for row in ours}


def parametrize(metafunc: pytest.Metafunc, select: Callable[..., list[Pair]], *names: str) -> None:
    """Give the test each pair that `select` makes of the options with these names."""
    option = metafunc.config.getoption
    try:
        pairs, done = select(*map(option, names)), _measured(metafunc.config)
    except ValueError as error:
        pytest.fail(str(error), pytrace=False)
    left = [pair for pair in pairs if not (option("resume") and pair in done)]
    metafunc.parametrize("pair", left, ids=str)


def record(config: pytest.Config, pair: Pair, figures: rows.Row) -> None:
    """Keep the row whatever it shows, and then fail the test if the row has a fault."""
    setting = {"card": device_name(DEVICE), "date": str(datetime.date.today())}
    row = pair._asdict() | setting | figures
    rows.add(config.getoption("rows"), [row])
    same_case = {p.contender: each for p, each in _measured(config).items() if p.case == pair.case}
    if not (faults := "; ".join(verdicts.faults(row, verdicts.reference(same_case)))):
        return
    if faults.startswith("BudgetError" if verdicts.is_ours(row) else "OutOfMemoryError"):
        pytest.skip(faults)
    pytest.fail(faults, pytrace=False)
