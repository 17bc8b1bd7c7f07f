"""The sizes, feature columns and score scale that stored re-rankers depend on."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

EMBEDDING_CANDIDATES, RULE_CANDIDATES = 96, 32
SHORTLIST_SIZE = EMBEDDING_CANDIDATES + RULE_CANDIDATES  # entity features add more

# A known fact scores KNOWN_SCORE, and a shortlisted candidate between 0 and that. Any other
# candidate scores its embedding score minus the query's maximum, which is 0 or less.
KNOWN_SCORE = 100.0
EVEN_ODDS_SCORE = KNOWN_SCORE / 2  # a shortlisted candidate scores this plus its log-odds
CURVE_KNOTS = -3.0, 0.0  # of the piecewise linear map from the network's logit to those log-odds
MASK_THRESHOLD = -1e30  # an entity with a lower score is never an answer
MASK_PENALTY = 2 * MASK_THRESHOLD

MIN_VALIDATION_FACTS = 50  # to fit a network
HIDDEN_UNITS = 48, 24  # of one ensemble member
RELATION_WEIGHTS = ("first_bias", "last")  # those with a row for each relation

_PAIR_COLUMNS = (
    *("score", "reverse_score", "is_self", "has_direct_link"),
    *(f"{end}_cosine_{x}" for end in ("answer", "entity") for x in ("max", "mean")),
    *(
        f"{end}_{x}"
        for end in ("candidate", "entity")
        for x in ("log_degree", "log_answer_count", "has_answers")
    ),
    *(
        f"path{length}_{x}"
        for length in (1, 2, 3)
        for x in ("max_confidence", "log_confidence", "log_walk_confidence", "log_count")
    ),
)
_LIST_COLUMNS = "neighbor_overlap", "knn_vote", "knn_cubed_vote", "max_score", "log_gap", "gap"
_RATE_COLUMNS = "candidate_log_answer_rate", "entity_log_answer_rate"
_ASKED_COLUMNS = "asked_log_answer_rate", "asked_log_degree", "is_reciprocal"

RANKER_COLUMNS = _PAIR_COLUMNS + _LIST_COLUMNS + _RATE_COLUMNS + _ASKED_COLUMNS
QUERY_COLUMNS = (*_ASKED_COLUMNS, "max_score")  # equal for all candidates of a query
ENSEMBLE_SIZE = 3
# This array marks a re-ranker whose folds are those of `get_fold`, which earlier ones' are not.
ENTITY_FOLDS = "ranker_entity_folds"

# Format version 2 had a second network, stored as "judge", which gave a triple its probability.
FORMAT_2_RANKER_COLUMNS, FORMAT_2_JUDGE_COLUMNS = _PAIR_COLUMNS + _LIST_COLUMNS, _PAIR_COLUMNS

# Two columns whose names differ by one of these pairs describe the two ends of a triple.
_MIRRORED_NAMES = (
    ("score", "reverse_score"),
    ("candidate_", "entity_"),
    ("answer_cosine", "entity_cosine"),
    ("answers_", "entities_"),
    ("mentions", "mentioned"),
    ("contains", "contained"),
    ("name_text", "text_name"),
)


class SearchConfig(NamedTuple):
    """The settings of a model's path search."""

    dense: bool = False  # widens the beam for paths of two steps, and narrows that for three
    direct_links: bool = True  # whether a fact between the two entities is a feature


def find_mirrored_columns(names: Sequence[str]) -> list[int]:
    """Returns for each column the index of its counterpart at the other end, or its own."""
    indices = list(range(len(names)))
    for (index, name), (old, new) in itertools.product(enumerate(names), _MIRRORED_NAMES):
        if old in name and (mirror := name.replace(old, new)) in names:
            other = names.index(mirror)
            if (indices[index], indices[other]) == (index, other):
                indices[index], indices[other] = other, index
    return indices


def get_network_shapes(
    column_count: int, relation_count: int, size: int = ENSEMBLE_SIZE
) -> dict[str, tuple[int, int]]:
    """Returns the shapes of the arrays of `size` merged members. `second` is block-diagonal."""
    first, second = (size * units for units in HIDDEN_UNITS)
    return {
        "first": (first, column_count),
        "first_bias": (relation_count, first),
        "second": (second, first),
        "second_bias": (1, second),
        "last": (relation_count, second),
        "last_bias": (1, size),
    }


def get_fold[Ids](entities: Ids) -> Ids:
    """Returns the index of the re-ranker member that is not fitted on each entity's queries."""
    # The prime keeps a table's regular ids from putting every head in one fold.
    return entities % 29 % ENSEMBLE_SIZE  # type: ignore[operator, return-value]
