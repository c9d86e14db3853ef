"""Which of a joint graph's nodes are forward's, and which are backward's."""

import operator

import torch
from torch import fx

from .. import compat
from ..capture.joint import Joint
from ..errors import Unsupported

_COPY = torch.ops.aten.copy_.default


def root(node: fx.Node) -> fx.Node:
    """The node whose memory this one views."""
    while compat.operators.is_view(node.target) or (
        node.target is operator.getitem and compat.operators.is_view(node.all_input_nodes[0].target)
    ):
        node = node.all_input_nodes[0]
    return node


class Phases:
    """`mutations` are the writes to inputs, which belong at the end of forward."""

    def __init__(self, joint: Joint) -> None:
        nodes = [n for n in joint.module.graph.nodes if n.op in ("call_function", "get_attr")]
        tags = {node: node.meta.get("partitioner_tag", "") for node in nodes}
        self.mutations = [node for node in nodes if node.target is _COPY]
        if joint.tangents and any("backward" in tags[node] for node in self.mutations):
            raise Unsupported("the graph changes an input during backward")
        nodes = [node for node in nodes if node.target is not _COPY]
        # The tags miss the backward of a custom Function, so also follow the tangents.
        in_backward = set(joint.tangents.values())
        for node in nodes if joint.tangents else ():
            if "backward" in tags[node] or in_backward.intersection(node.all_input_nodes):
                in_backward.add(node)
        self.backward = [node for node in nodes if node in in_backward]
        self.forward = [node for node in nodes if node not in in_backward]
        self.read_in_backward = {
            root(source) for node in self.backward for source in node.all_input_nodes
        }
