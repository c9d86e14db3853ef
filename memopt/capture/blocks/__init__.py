"""Trace each block that a graph repeats only once.

`find` picks the calls of modules that do the same. The first of a kind is traced into a `template`,
and the whole graph's trace gets a `stand_in` for each. `splice` then copies the templates in, which
gives the joint graph that tracing every block would have given.
"""

from .interpreter import BlockInterpreter

__all__ = ["BlockInterpreter"]
