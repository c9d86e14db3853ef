"""memopt's step as a Graphviz diagram. Steps that write to the same memory share a colour."""

from collections import defaultdict

from ..sizes import format_bytes
from ..terminal import printable
from .records import Findings
from .tables import module_name, title
from .trace import Lifetime

_GOLDEN = 0.618034  # as a step of hue, it keeps neighbours far apart


def _quoted(*lines: str) -> str:
    shown = map(printable, lines)
    escaped = (s.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for s in shown)
    return '"' + "\\n".join(escaped) + '"'


def render(report: Findings) -> str:
    trace = report.memopt.trace
    written: dict[int, list[Lifetime]] = defaultdict(list)
    for life in trace.tensors:
        written[life.start].append(life)
    hues: dict[int, float] = {}  # by offset
    lines = [
        "digraph memopt {",
        f"  label={_quoted(title(report))}; labelloc=t;",
        '  node [shape=box, fontname="Helvetica", fontsize=10];',
    ]
    for now, step in enumerate(trace.steps):
        if now not in written:
            continue
        largest = max(written[now], key=lambda life: life.nbytes)
        size, colour = format_bytes(largest.nbytes), "white"
        if largest.offset is not None:
            hue = hues.setdefault(largest.offset, len(hues) * _GOLDEN % 1)
            size, colour = f"{size} in {largest.key} at {largest.offset}", f"{hue:.4f} 0.4 1"
        label = _quoted(module_name(report, step.module), step.op, size)
        style = "filled,dashed" if step.recomputed else "filled"
        lines.append(f'  n{now} [label={label}, style="{style}", fillcolor="{colour}"];')
        sources = dict.fromkeys(trace.tensors[index].start for index in step.reads)
        lines += [f"  n{source} -> n{now};" for source in sources]
    return "\n".join([*lines, "}", ""])
