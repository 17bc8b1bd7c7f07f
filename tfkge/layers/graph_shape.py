"""The graph statistics from which a layer chooses its defaults."""

import math
from typing import NamedTuple

_SPARSE, _DENSE = 3, 12  # training facts per entity
_DOMINANT_SHARE = 0.6


class GraphShape(NamedTuple):
    """The sizes of a graph.

    Args:
        entities: the number of entities.
        relations: the number of relations, without their reciprocals.
        facts: the number of training facts.
        largest_relation_facts: how many of them the most frequent relation has.
    """

    entities: int
    relations: int
    facts: int
    largest_relation_facts: int = 0

    @property
    def density(self) -> float:
        """From 0 at three facts per entity or fewer, to 1 at twelve or more."""
        return min(1, max(0, math.log(self.facts / self.entities / _SPARSE, _DENSE / _SPARSE)))

    @property
    def is_interaction_graph(self) -> bool:
        """Whether the graph is dense and most facts have one relation, as in a table of likes."""
        return self.density >= 0.5 and self.largest_relation_facts > _DOMINANT_SHARE * self.facts

    def between(self, sparse: float, dense: float) -> float:
        """Interpolates a setting by the graph's density.

        Args:
            sparse: the value for a sparse graph.
            dense: the value for a dense graph.

        Returns:
            The value for this graph.
        """
        return round(sparse + self.density * (dense - sparse), 3)
