"""Each model's score as its paper writes it: float64 NumPy, one triple at a time.

Nothing here is shared with the library. Pairs are interleaved, as in the papers; the library stores
the two halves contiguously, which `interleave` undoes.
"""

import numpy as np


def interleave(x):
    return np.stack(np.split(x, 2), axis=1).ravel()


def make_givens(pairs, reflection=False):
    matrix = np.zeros((len(pairs), len(pairs)))
    for i in range(0, len(pairs), 2):
        c, s = pairs[i : i + 2] / np.hypot(*pairs[i : i + 2])
        matrix[i : i + 2, i : i + 2] = [[c, s], [s, -c]] if reflection else [[c, -s], [s, c]]
    return matrix


def to_complex(x):
    return x[0::2] + 1j * x[1::2]


def exp_map(v, c):
    length = np.sqrt(c) * np.linalg.norm(v)
    return np.tanh(length) * v / length


def mobius_add(x, y, c):
    numerator = (1 + 2 * c * x @ y + c * y @ y) * x + (1 - c * x @ x) * y
    return numerator / (1 + 2 * c * x @ y + c**2 * (x @ x) * (y @ y))


def compute_geodesic(x, y, c):
    return 2 / np.sqrt(c) * np.arctanh(np.sqrt(c) * np.linalg.norm(mobius_add(-x, y, c)))


def flexible_add(x, y, alpha):
    return alpha * (x + y) / (1 + x @ y)


def apply_attention(h, w):
    candidates = np.stack([make_givens(w["rotation"]) @ h, make_givens(w["reflection"], True) @ h])
    exponentials = np.exp(candidates @ w["context"] / np.sqrt(len(h)))
    return exponentials / exponentials.sum() @ candidates


def score_euclidean(q, t):
    return -np.sum((q - t) ** 2)


def score_hyperbolic(map_head, t, w):
    c = np.log1p(np.exp(w["curvature"][0]))
    q = mobius_add(map_head(c), exp_map(w["translation"], c), c)
    return -(compute_geodesic(q, exp_map(t, c), c) ** 2)


def score_flexible(q, t, w, distance):
    x = np.linalg.norm(flexible_add(-q, t, w["distance_alpha"][0]))
    return -x * np.exp(x) if distance else score_euclidean(q, t)


def score_rotl(h, t, w, distance, vector_alpha, initial_alpha):
    assert len(w["alpha"]) == (len(h) if vector_alpha else 1)
    q = flexible_add(make_givens(w["rotation"]) @ h, w["translation"], w["alpha"])
    return score_flexible(q, t, w, distance)


def score_rot2l(h, t, w, distance, vector_alpha, initial_alpha, mid, gamma, identity_init):
    assert len(w["inner_alpha"]) == len(w["outer_alpha"]) == (len(h) if vector_alpha else 1)

    def apply_layer(x, name):
        r = np.concatenate([w[f"{name}_translation"], w[f"{name}_rotation"]])
        f = np.concatenate([w[f"{name}_f"][0::2], w[f"{name}_f"][1::2]])
        translation, pairs = np.split(np.stack([r, f], axis=1).ravel(), 2)
        return flexible_add(make_givens(pairs) @ x, translation, w[f"{name}_alpha"])

    hidden = apply_layer(h, "inner")
    q = apply_layer(np.tanh(hidden) + gamma * h if mid else hidden, "outer")
    return score_flexible(q, t, w, distance)


def score_roth(h, t, w):
    def map_head(c):
        return make_givens(w["rotation"]) @ mobius_add(
            exp_map(h, c), exp_map(w["first_translation"], c), c
        )

    return score_hyperbolic(map_head, t, w)


def score_murp(h, t, w):
    translated = mobius_add(exp_map(t, 1), exp_map(w["translation"], 1), 1)
    return -(compute_geodesic(exp_map(w["stretch"] * h, 1), translated, 1) ** 2)


def score_rotate(h, t, w, margin):
    rotation = np.exp(1j * np.angle(to_complex(w["rotation"])))
    return margin - np.abs(to_complex(h) * rotation - to_complex(t)).sum()


def score_hole(h, t, w):
    n = len(h)
    correlation = [sum(h[(k - j) % n] * t[k] for k in range(n)) for j in range(n)]
    return w["relation"] @ correlation


def unpack_spectrum(packed):
    """Expands the library's orthonormal packing into the conjugate-symmetric DFT."""
    n = len(packed)
    real_count = 2 - n % 2
    real, imaginary = np.split(packed[real_count:], 2)
    pairs = (real + 1j * imaginary) / np.sqrt(2)
    return np.sqrt(n) * np.concatenate(
        [packed[:1], pairs, packed[1:real_count], pairs[::-1].conj()]
    )


def score_spectral_hole(h, t, w):
    h, r, t = (unpack_spectrum(x) for x in (h, w["relation"], t))
    return np.vdot(r, h.conj() * t).real / len(h)


def score_tucker(h, t, w, relation_dim):
    core = w["core"].reshape(len(h), relation_dim, len(h)) / np.sqrt(relation_dim * len(h))
    product = np.einsum("irj,i,r,j", core, h + w["head_shift"], w["relation"], t)
    return product + w["query_shift"] @ t


def score_affe(h, t, w, stretch, matrix, sharpness, own_entity):
    q = (1 + stretch * w["stretch"]) * (make_givens(w["rotation"]) @ h) + w["translation"]
    q += matrix * h @ w["matrix"] if matrix else 0
    scaled = np.exp(sharpness * w["log_scale"][0]) * score_euclidean(q, t)
    penalty = own_entity * w["own_penalty"][0] * np.array_equal(h, t)
    return sharpness * w["offset"][0] + scaled - penalty


def score_affe_format_1(h, t, w, stretch, matrix, sharpness, own_entity, vacancy):
    """Takes coordinates in the library's order, as the two vacancy coordinates are unpaired."""
    paired_count = len(w["rotation"])
    order = interleave(np.arange(paired_count))
    q = np.zeros(len(h))
    q[order] = make_givens(w["rotation"][order]) @ h[order]
    q[:paired_count] = (1 + stretch * w["stretch"]) * q[:paired_count] + w["translation"]
    q += matrix * h[:paired_count] @ w["matrix"] if matrix else 0
    vacancy_score = vacancy * w["vacancy"] @ t[paired_count:] if vacancy else 0
    self_similarity = max(0, 1 - np.sum((h - t) ** 2) / (0.02 * h @ h))
    scaled = np.exp(sharpness * w["log_scale"][0]) * score_euclidean(q, t)
    return (
        sharpness * w["offset"][0]
        + scaled
        - own_entity * w["own_penalty"][0] * self_similarity
        + vacancy_score
    )


PAIRED_MODELS = {
    "affe": score_affe,
    "rotl": score_rotl,
    "rot2l": score_rot2l,
    "roth": score_roth,
    "refh": lambda h, t, w: score_hyperbolic(
        lambda c: exp_map(make_givens(w["reflection"], True) @ h, c), t, w
    ),
    "atth": lambda h, t, w: score_hyperbolic(lambda c: exp_map(apply_attention(h, w), c), t, w),
    "rote": lambda h, t, w: score_euclidean(make_givens(w["rotation"]) @ h + w["translation"], t),
    "refe": lambda h, t, w: score_euclidean(
        make_givens(w["reflection"], True) @ h + w["translation"], t
    ),
    "atte": lambda h, t, w: score_euclidean(apply_attention(h, w) + w["translation"], t),
    "rotate": score_rotate,
    "complex": lambda h, t, w: (
        np.sum(to_complex(w["relation"]) * to_complex(h) * to_complex(t).conj()).real
    ),
}
REFERENCES = PAIRED_MODELS | {
    "mure": lambda h, t, w: score_euclidean(w["stretch"] * h, t + w["translation"]),
    "murp": score_murp,
    "affe@1": score_affe_format_1,
    "tucker": score_tucker,
    "transe": lambda h, t, w, norm, margin: margin - np.linalg.norm(h + w["translation"] - t, norm),
    "distmult": lambda h, t, w: np.sum(h * w["relation"] * t),
    "hole": score_hole,
    "spectral_hole": score_spectral_hole,
}


def score(model, head, relation, tail):
    """Computes the reference score of one triple of ids from a `LinkModel`'s weights."""
    layer, dim = model.scorer, model.dim
    paired = layer.model_name in PAIRED_MODELS

    def to_paper_layout(values):
        values = np.asarray(values, float)
        for axis, size in enumerate(values.shape):
            if paired and size == dim:
                values = np.take(values, interleave(np.arange(dim)), axis)
        return values

    rows = {False: layer.relation_table.numpy()[relation], True: layer.shared_table.numpy()[0]}
    weights = {}
    for name, weight in layer.declare_weights().items():
        values, rows[weight.shared] = np.split(rows[weight.shared], [weight.size])
        weights[name] = to_paper_layout(values.reshape(weight.axes))
    vectors, biases = model.entity_table.numpy(), model.bias_table.numpy()
    options = model.architecture["options"]
    total = REFERENCES[layer.model_name](
        to_paper_layout(vectors[head]), to_paper_layout(vectors[tail]), weights, **options
    )
    return total + (biases[head, 0] + biases[tail, 1] if model.bias else 0)


def randomize_weights(model, seed=0, scale=0.1):
    """Adds Gaussian noise of deviation `scale` to every weight, so that no term is zero."""
    random = np.random.default_rng(seed)
    for weight in model.weights:
        weight.assign(weight.numpy() + random.normal(0, scale, weight.shape))
    return model
