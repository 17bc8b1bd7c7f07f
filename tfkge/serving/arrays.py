"""A model as the named arrays that its signatures read. This needs NumPy alone.

| Arrays | Hold |
|---|---|
| `vectors`, `squared_norms`, `head_bias`, `tail_bias` | The entities |
| `relations` and `shared`, or `weight_<name>` for each | The scoring layer's weights |
| `slopes`, `intercepts` | The Platt scaling of the embedding's scores |
| Those of `build_fact_arrays` | The known facts, if the model carries them |
| Those of `build_rule_trie`, `answer_rates`, `svd_*`, `ranker_*` | The evidence, if it has any |
| `curve_slopes`, `curve_intercepts` | The map from the re-ranker's logit to log-odds |
| `judge_*` | In their place, the calibration network of format version 2 |
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from tfkge.reranking.config import CURVE_KNOTS
from tfkge.serving.quantization import Arrays, compute_squared_norms, encode_column, encode_rows

_MAX_UNQUANTIZED_SIZE = 2**13  # a small weight saves few bytes, and affects many queries
# A row of these spans several orders of magnitude.
_EXACT_ARRAYS = ("answer_rates", "feature_knots", "ranker_first", "ranker_cold_bias")


class Capabilities(NamedTuple):
    """The optional parts that a model has."""

    has_facts: bool
    has_rules: bool
    has_reranker: bool
    has_calibrated_scores: bool
    has_calibration_network: bool
    has_platt_scaling: bool

    @classmethod
    def from_arrays(cls, names: Collection[str]) -> Self:
        markers = ("answers", "rule_root", "ranker_first", "ranker_skip", "judge_first", "slopes")
        return cls(*(marker in names for marker in markers))


def list_signatures(arrays: Collection[str], on_device: bool) -> list[str]:
    """Lists the signatures of a model with these `arrays`. Python alone needs fewer."""
    names = ["score_all", "top_k", "top_k_among", "suggest"] if on_device else []
    names += ["fold_in", "score_candidates", "vectors"]
    capabilities = Capabilities.from_arrays(arrays)
    # Python gets calibrated scores from `shortlist`, once for all triples of a query.
    names += ["score_triples"] if on_device or not capabilities.has_calibrated_scores else []
    is_separate = capabilities.has_calibrated_scores or capabilities.has_calibration_network
    names += ["score_embedding"] if is_separate else []
    if capabilities.has_rules:
        names += ["explain", "explain_answers"] if on_device else ["explain_answers"]
    if "encoder_vectors" in arrays:
        names += ["encode_entities", "suggest_from_features"] if on_device else ["encode_entities"]
    return names + (["shortlist"] if capabilities.has_reranker else [])


def encode_entities(
    vectors: np.ndarray, biases: np.ndarray, quantize: str, like: Mapping | None = None
) -> Arrays:
    """Encodes `[n, dim]` vectors and `[n, 2 or 0]` biases; `like` is as for `encode_rows`."""
    arrays = encode_rows("vectors", vectors, quantize, like)
    columns = {"squared_norms": compute_squared_norms(arrays, "vectors")}
    columns |= dict(zip(("head_bias", "tail_bias"), biases.T, strict=False))
    for name, values in columns.items():
        arrays |= encode_column(name, values, quantize, like)
    return arrays


def encode_weights(weights: Mapping[str, np.ndarray], quantize: str) -> Arrays:
    """Encodes `weights`, and quantizes the large ones, most to no less than 8 bits."""
    arrays: Arrays = {}
    for name, values in weights.items():
        precision = "int8" if quantize == "int4" else quantize
        # An entity's vector sums many of these, and only a new entity's is computed from them.
        precision = "int4" if (name, precision) == ("encoder_terms", "int8") else precision
        is_large = values.size > _MAX_UNQUANTIZED_SIZE and name not in _EXACT_ARRAYS
        arrays |= encode_rows(name, values, precision if is_large else "none")
    return arrays


def encode_calibration(
    calibration: Mapping[str, Any] | None, num_relations: int, has_curves: bool
) -> Arrays:
    """Encodes the curves of each relation and reciprocal, or placeholders if there are none.

    Args:
        calibration: that of a `LoadedModel`.
        num_relations: without reciprocals.
        has_curves: whether the model has a re-ranker whose scores are calibrated.
    """
    count = 2 * num_relations
    arrays = {"slopes": np.zeros((count, 2)), "intercepts": np.zeros(count)}
    if has_curves:
        arrays["curve_slopes"] = np.ones((count, len(CURVE_KNOTS) + 1))
        arrays["curve_intercepts"] = np.zeros(count)
    return {
        name: np.float32((calibration or {}).get(name, x)).reshape(count, *[-1] * (x.ndim - 1))
        for name, x in arrays.items()
    }
