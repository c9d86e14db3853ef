"""Draw the tables and the plot from rows. It needs no GPU.

python -m bench.publish .benchmarks/rows.json          # print the tables of a run
python -m bench.publish .benchmarks/rows.json --docs   # keep its rows, and redraw the manual's
python -m bench.publish --docs                         # redraw from the rows that are kept
"""

import argparse
import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bench import loop_tables, plot, rows, tables
from bench.workloads import MAIN

START, END = "<!-- results: written by bench.publish -->", "<!-- end of results -->"
_ROOT = Path(__file__).parent.parent


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench.publish",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="rows (default: bench/rows.json)")
    add(
        "--docs",
        action="store_true",
        help="update bench/rows.json, docs/benchmarks.* and README.md",
    )
    add("--plot", type=Path, help="write the plot here, as .svg or .png")
    add("--card", help="part of its name, if there are several (default: the one with most rows)")
    return parser


def one_card(found: list[rows.Row], wanted: str | None) -> tuple[tables.Results, tables.Results]:
    """The results of single steps, and those of whole loops."""
    cards = Counter(row["card"] for row in found if (wanted or "") in row["card"])
    card = max(cards, key=cards.__getitem__, default=None)
    own = [row for row in found if row["card"] == card]
    steps, loops = tables.results_of(own), loop_tables.results_of(own)
    if not (steps or loops):
        raise ValueError(
            f"there is no eager row{f' for {wanted}' if wanted else ''} to compare with"
        )
    return steps, loops


def results_text(steps: tables.Results, loops: tables.Results) -> str:
    return "\n\n".join([*(tables.sections(steps) if steps else ()), *loop_tables.sections(loops)])


def headlines(steps: tables.Results, loops: tables.Results) -> str:
    return "\n\n".join(filter(None, (tables.headline(steps), loop_tables.headline(loops))))


def _with_results(page: Path, text: str) -> str:
    before, _, rest = page.read_text().partition(START)
    if END not in rest:
        raise ValueError(f"{page} lacks the lines {START} and {END}")
    return f"{before}{START}\n\n{text}\n\n{rest[rest.index(END) :]}"


def publish(args: argparse.Namespace, root: Path) -> None:
    kept, page = root / "bench" / "rows.json", root / "docs" / "benchmarks.md"
    files = [kept] * (not args.files or (args.docs and kept.exists())) + args.files
    found = functools.reduce(rows.joined, map(rows.load, files))
    steps, loops = one_card(found, args.card)
    plotted = {case: each for case, each in steps.items() if case in MAIN} or steps
    if (args.plot or args.docs) and not plotted:
        raise ValueError("there are no rows of single steps to plot")
    if args.plot:
        plot.draw(plotted, args.plot)
    if not args.docs:
        every_row = tables.titled({"Every row": tables.details(steps)})
        print(results_text(steps, loops), *every_row, sep="\n\n")
        return
    image = "![Step memory against step time](benchmarks.svg)"
    texts = {
        page: f"{image}\n\n{results_text(steps, loops)}",
        root / "README.md": headlines(steps, loops),
    }
    pages = {path: _with_results(path, text) for path, text in texts.items()}
    rows.add(kept, found)
    plot.draw(plotted, page.with_suffix(".svg"))
    for path, text in pages.items():
        path.write_text(text)


def main(argv: Sequence[str] | None = None, root: Path = _ROOT) -> None:
    parser = _parser()
    try:
        publish(parser.parse_args(argv), root)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
