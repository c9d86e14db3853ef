"""Make small models use CUDA graphs. On the CPU their stretches run as plain functions."""

import copy
from unittest import mock

from memopt.driver import planned
from memopt.driver.install import installed


def graphs_for_small_models():
    def choose(graph):
        costs = copy.copy(graph.costs)
        costs.graph_bytes = 64 << 20
        planner = graph._new_planner(costs)
        return planner.plan(len(list(planner.points())) // 2, spill=False)

    return mock.patch.object(planned.PlannedGraph, "_choose", choose)


def captures(model):
    graphs = installed(model).manager.graphs.values()
    return [
        replays for graph in graphs for replays in graph.executable.code.graphs.captured.values()
    ]
