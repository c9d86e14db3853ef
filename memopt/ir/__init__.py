"""The records that pass from stage to stage: a Program goes in to the planner, a Schedule out.

Sizes are bytes, strides and offsets are elements, and lifetimes are half-open. A number in a
shape, a stride or an offset may be symbolic; see `symbolic.py`.
"""

# ruff: noqa: F401
from .formulas import Values, at_hints, varies
from .loops import Depth, Expr, Nest, Ref, Statement
from .op import (
    DELIVER,
    END,
    REPEAT,
    RETURN,
    TILES,
    Form,
    Measured,
    Op,
    OpKind,
    Origin,
    Place,
    Places,
    needed_ops,
)
from .program import SNAPSHOT_BYTES, Deferral, Pattern, Program, Receiver
from .schedule import Buffer, Instruction, Lifetime, Schedule, live_bytes
from .storage import Storage, View, Window, map_views, views_in
from .symbolic import Symbols, hint, is_symbolic
