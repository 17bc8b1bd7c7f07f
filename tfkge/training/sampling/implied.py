"""Facts that the training facts imply but lack, such as the reverse of a symmetric one.

A small embedding cannot memorise its training facts, so it cannot apply a rule to them at query
time. It can learn the few conclusions instead.
"""

import numpy as np

from tfkge.data import Graph
from tfkge.data.facts import FactIndex, add_reciprocals, isin_rows
from tfkge.reranking.mining import count_rules

# A graph is incomplete, so even an exact rule has exceptions. Rules of lower confidence are less
# accurate than the embedding, and lowered its MRR.
_MIN_CONFIDENCE = 6 / 7


def find_implied_facts(graph: Graph, repeats: int) -> np.ndarray:
    """Derives `[n, 3]` facts from train by rules `a(x, y) → b(x, y)` and `a(y, x) → b(x, y)`.

    Each is repeated `repeats` times, or fewer if they would then outnumber the training facts.
    """
    count = len(graph.relations)
    rules = count_rules(graph.train, len(graph.entities), count, lengths=(1,))
    is_loop = graph.train[:, 0] == graph.train[:, 2]
    heads, relations, tails = add_reciprocals(graph.train[~is_loop], count).T
    # A rule is applied to every fact of its premise, also where the entity has no fact to confirm
    # it, so every one of them is a case.
    rules = rules._replace(cases=np.bincount(relations, minlength=2 * count)[rules.relations[:, 1]])
    conclusions, premises = rules.relations[rules.confidences >= _MIN_CONFIDENCE, :2].T
    by_premise = FactIndex(
        np.column_stack([0 * premises, premises, conclusions])[conclusions < count]
    )
    indices, relations = by_premise.get_answers(0 * relations, relations)
    implied = np.unique(np.column_stack([heads[indices], relations, tails[indices]]), axis=0)
    implied = implied[~isin_rows(implied, graph.train)]
    return implied.repeat(min(repeats, len(graph.train) // max(len(implied), 1)), axis=0)
