"""A linear autoencoder of one dense relation, as in collaborative filtering.

With the truncated SVD `U·s·Vᵀ` of the degree-normalised adjacency matrix, ridge regression from a
query's known answers to all its answers has the weights `V·diag(s² / (s² + λ))·Vᵀ`. This is a
low-rank form of EASE (Steck 2019). It reads many more known answers than the path search does.

| Array | Holds |
|---|---|
| `svd_mask` | `[2R, 1]`: 1 for the relation and its reciprocal |
| `svd_vectors` | Two rows of zeros, and then each entity as a tail and as a head |
"""

import numpy as np

SVD_COLUMNS = "svd_score", "svd_log_score"
RANK, DEGREE_EXPONENT = 32, 0.25

_MIN_SHARE, _MIN_FACTS_PER_ENTITY, _MIN_ENTITIES = 0.5, 6, 4 * RANK
_RIDGE_RATIO = 3.0  # λ over the median of s²


def select_dense_relation(facts: np.ndarray, num_relations: int) -> np.ndarray | None:
    """Returns the `svd_mask` of a dense relation that has most of `[n, 3]` `facts`, if any."""
    relation = np.bincount(facts[:, 1]).argmax()
    pairs = facts[facts[:, 1] == relation, ::2]
    min_facts = max(_MIN_SHARE * len(facts), _MIN_FACTS_PER_ENTITY * len(np.unique(pairs)))
    if len(pairs) < min_facts or min(len(np.unique(x)) for x in pairs.T) < _MIN_ENTITIES:
        return None
    return (np.arange(2 * num_relations) % num_relations == relation).astype(np.float32)[:, None]


def build_svd_arrays(
    facts: np.ndarray, num_entities: int, mask: np.ndarray
) -> dict[str, np.ndarray]:
    """Factorises those of `[n, 3]` `facts` whose relation `mask` selects."""
    from scipy import sparse
    from scipy.sparse.linalg import svds

    heads, _, tails = facts[mask[facts[:, 1], 0] > 0].T
    scales = [np.bincount(x, minlength=num_entities) for x in (heads, tails)]
    head_scales, tail_scales = ((x > 0) / x.clip(1) ** DEGREE_EXPONENT for x in scales)
    values = np.float32(head_scales[heads] * tail_scales[tails])
    matrix = sparse.csr_array((values, (heads, tails)), (num_entities, num_entities))
    left, singular_values, right = svds(matrix, RANK, tol=1e-3, rng=0)
    squares = singular_values**2
    gains = np.sqrt(squares / (squares + _RIDGE_RATIO * np.median(squares) + 1e-12))
    vectors = np.stack([right.T * tail_scales[:, None], left * head_scales[:, None]], 1) * gains
    vectors = np.pad(vectors.reshape(-1, RANK), [(2, 0), (0, 0)]).astype(np.float32)
    return {"svd_mask": mask, "svd_vectors": vectors}
