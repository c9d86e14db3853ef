"""Symbolic sizes against plain integers, on seeded random formulas."""

import operator
import random

import pytest

from memopt.ir import Symbols, hint
from memopt.ir.formulas import Guards, formula
from memopt.ir.symbolic import factor

OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]


def worked_out(seed, sizes):
    """Numbers that are made from the sizes. Divisors are positive."""
    draw, numbers = random.Random(seed), [*sizes, 1, 2, 8]
    divisors = [*sizes, sizes[0] * sizes[1], sizes[0] + 1, 2, 3, 8]
    for _ in range(8):
        apply = draw.choice(OPERATORS)
        divides = apply in (operator.floordiv, operator.mod)
        numbers.append(apply(draw.choice(numbers), draw.choice(divisors if divides else numbers)))
    return tuple(numbers)


def symbolic(hints):
    symbols = Symbols(dict(zip("ab", hints)))
    return symbols, [symbols.atom(name, value) for name, value in zip("ab", hints)]


@pytest.mark.parametrize("first_seed", [0, 200])
def test_formulas_hold_at_every_size(first_seed):
    for seed in range(first_seed, first_seed + 200):
        symbols, sizes = symbolic((12, 7))
        numbers = worked_out(seed, sizes)
        assert tuple(map(hint, numbers)) == worked_out(seed, (12, 7))
        assert not symbols.guards
        for values in [(2, 2), (5, 31), (64, 9), (1001, 16)]:
            plain = worked_out(seed, values)
            assert formula(symbols, numbers)(values) == plain
            assert not any(n % factor(size, 16) for size, n in zip(numbers, plain))
            assert all(n == plain[numbers.index(size)] for size, n in zip(numbers, plain))


def test_guards_admit_just_the_sizes_that_compare_alike():
    for seed in range(200):
        symbols, sizes = symbolic((12, 7))
        *_, a, b, c = worked_out(seed, sizes)
        answers, guards = (a < b, c >= 8), Guards(symbols)
        for values in [(12, 7), (2, 2), (5, 31), (64, 9), (13, 7)]:
            *_, a, b, c = worked_out(seed, values)
            assert guards.hold(values) == ((a < b, c >= 8) == answers)
