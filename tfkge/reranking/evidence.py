"""The stored state of re-ranking: the rules, and the weights of the network."""

import dataclasses
from typing import Self

import numpy as np

from tfkge.data.facts import FactIndex
from tfkge.reranking.answer_rates import compute_answer_rates
from tfkge.reranking.config import ENTITY_FOLDS, RANKER_COLUMNS, SearchConfig, get_network_shapes
from tfkge.reranking.index_arrays import build_rule_trie
from tfkge.reranking.mining import Rules, count_rules
from tfkge.reranking.svd import SVD_COLUMNS, build_svd_arrays

_MAX_RULES = 40_000
_MIN_DENSE_DEGREE = 8  # the median, over facts, of the lower degree of head and tail


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The rules, and the network that weighs them.

    Attributes:
        rules: the mined path rules.
        search: the settings of the path search.
        arrays: those of `build_rule_trie`, `answer_rates`, any of `build_svd_arrays`, and any
            weights of the re-ranker.
        reranks: whether the re-ranker is fitted, and orders the answers.
        uses_features: whether it has the columns of entity features.
    """

    rules: Rules
    search: SearchConfig
    arrays: dict[str, np.ndarray]
    reranks: bool = False
    uses_features: bool = False

    @classmethod
    def from_facts(
        cls, facts: np.ndarray, num_entities: int, num_relations: int, direct_links: bool = True
    ) -> Self:
        """Mines the rules of `[n, 3]` training `facts`. The result has no network."""
        lengths = (1, 2, 3) if direct_links else (2, 3)
        rules = count_rules(facts, num_entities, num_relations, lengths).select_best(_MAX_RULES)
        degrees = np.bincount(facts[:, ::2].ravel())[facts[:, ::2]]
        search = SearchConfig(bool(np.median(degrees.min(1)) >= _MIN_DENSE_DEGREE), direct_links)
        index = FactIndex.from_triples(facts, num_relations)
        rates = compute_answer_rates(index, num_entities, num_relations)
        return cls(rules, search, build_rule_trie(rules, num_relations) | {"answer_rates": rates})

    @property
    def has_calibrated_scores(self) -> bool:
        """Whether it has a re-ranker whose score is also the probability, as format 2 has not."""
        return "ranker_skip" in self.arrays

    @property
    def svd_columns(self) -> tuple[str, ...]:
        """The re-ranker's last columns."""
        return SVD_COLUMNS if "svd_mask" in self.arrays else ()

    def with_svd(self, facts: np.ndarray, num_entities: int, mask: np.ndarray | None) -> Self:
        """Adds or replaces the arrays of `build_svd_arrays`, unless `mask` is None."""
        return self.with_arrays({} if mask is None else build_svd_arrays(facts, num_entities, mask))

    def with_zero_network(self, column_count: int = len(RANKER_COLUMNS)) -> Self:
        """Adds a re-ranker of zeros, so that features can be extracted before it is fitted.

        `column_count` excludes `svd_columns`.
        """
        column_count += len(self.svd_columns)
        query_relation_count = len(self.arrays["rule_root"])
        shapes = get_network_shapes(column_count, query_relation_count // 2)
        shapes["skip"] = 1, column_count
        if self.uses_features:
            shapes |= {"cold": (2, column_count + 1), "cold_bias": (query_relation_count, 2)}
        return self.with_arrays(
            {f"ranker_{name}": np.zeros(shape, np.float32) for name, shape in shapes.items()}
            | {ENTITY_FOLDS: np.ones((1, 1), np.float32)}
        )

    def with_arrays(self, overrides: dict[str, np.ndarray]) -> Self:
        """Returns a copy in which `overrides` replace or extend the arrays."""
        return dataclasses.replace(self, arrays=self.arrays | overrides)
