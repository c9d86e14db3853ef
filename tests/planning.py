"""Reach the planner's input and output for an optimized model, and stand in for a card."""

import contextlib
import dataclasses
from unittest import mock

import memopt
from memopt.driver import manager
from memopt.driver import planned as steps
from memopt.driver.install import installed
from memopt.plan import planner
from memopt.plan.machine import Machine
from memopt.plan.planner import candidates
from memopt.plan.step import Allowance
from memopt.rewrite.tile import forms


def plan_of(model):
    return memopt.status(model).plans[-1]


def planned(model):
    """The last step that was planned, with its machine and its plans."""
    return list(installed(model).manager.steps._planned.values())[-1]


def candidates_of(model):
    step, machine, *_ = planned(model)
    return candidates(step, machine, {})


def priced_as(name, **changes):
    """Plans are for this card. On the CPU they still run, with CUDA graphs as plain functions."""
    in_hand, card = manager.machine_in_hand, Machine.named(name).card._replace(**changes)
    return mock.patch.object(
        manager, "machine_in_hand", lambda *args: dataclasses.replace(in_hand(*args), card=card)
    )


@contextlib.contextmanager
def cuda_graphs_for_small_models(cublas=True):
    def plan_step(step, budget, machine, searches):
        found = candidates(
            step, machine, {}, allowance=Allowance(64 << 20, cublas and machine.pools)
        )
        return found.plan(list(found)[len(list(found)) // 2], spill=False)

    with priced_as("H100"), mock.patch.object(steps, "plan_step", plan_step):
        yield


@contextlib.contextmanager
def in_the_last_form(parts):
    """Wide regions run in at least so many tiles, however small they are."""
    problems = planner.problems

    def last(*args):
        return [[form for forms in problems(*args) for form in forms][-1:]]

    medium = forms._MEDIUM._replace(parts=parts)
    with (
        mock.patch.object(planner, "problems", last),
        mock.patch.multiple(forms, _SMALLEST_TILE=1, _FINE=(), _MEDIUM=medium),
    ):
        yield


def runners(model):
    variants = installed(model).manager.variants.values()
    return [runner for each in variants for runner in each.runners()]


def captures(model):
    codes = [each.code for runner in runners(model) for each in runner.executables.values()]
    return [replays for code in codes for replays in code.cuda_graphs.captured.values()]
