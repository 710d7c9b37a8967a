"""A sum tree: draws slots in proportion to their weights."""

import numpy as np

from feedline.compiled import Doubles, Integers, kernel


class SumTree:
    """Node n is the sum of nodes 2n and 2n + 1, and the second half of the nodes are the slots."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self.nodes = np.zeros(2 * slots)

    def weights(self, slots: Integers) -> Doubles:
        return self.nodes[self._slots + slots]

    def set(self, slots: Integers, weights: Doubles) -> None:
        _set(self.nodes, self._slots + slots, weights)

    def find(self, fractions: Doubles) -> Integers:
        """The slot that lies each fraction of the way through the total weight."""
        return _find(self.nodes, fractions) - self._slots


@kernel()
def _set(nodes: Doubles, leaves: Integers, weights: Doubles) -> None:
    for number, node in enumerate(leaves):
        nodes[node] = weights[number]
        while node > 1:
            node //= 2
            nodes[node] = nodes[2 * node] + nodes[2 * node + 1]  # Not an increment, whose rounding would pile up.


@kernel()
def _find(nodes: Doubles, fractions: Doubles) -> Integers:
    leaves = np.empty(len(fractions), np.int64)
    for number, fraction in enumerate(fractions):
        node = 1
        remaining = fraction * nodes[1]
        while 2 * node < len(nodes):
            node *= 2
            # Rounding must not lead into an empty branch.
            if remaining >= nodes[node] and nodes[node + 1] > 0:
                remaining -= nodes[node]
                node += 1
        leaves[number] = node
    return leaves
