"""Platt scaling: a logistic curve from scores to probabilities, for each relation."""

from typing import Any

import numpy as np

# The precisions of the Gaussian priors on (a slope, the intercept), for scores of unit variance.
_POOLED_PRECISIONS, _RELATION_PRECISIONS = (0.1, 0.01), (1.0, 0.5)
_LOGIT_PRECISIONS = 50.0, 10.0
_MIN_SLOPE = 0.05  # so that a higher score never gives a lower probability


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Computes the logistic function, without overflow."""
    return 1 / (1 + np.exp(-np.maximum(logits, -80)))


def fit_logistic_regression(
    design: Any,
    labels: np.ndarray,
    prior: np.ndarray,
    precision: np.ndarray,
    scale: np.ndarray,
    minimum: np.ndarray,
    weights: np.ndarray | float = 1.0,
    label_frequency: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Finds the `[m]` coefficients that maximise the posterior under a Gaussian prior.

    Args:
        design: a dense or sparse `[n, m]` matrix.
        labels: bool `[n]`.
        prior: `[m]` means of the coefficients.
        precision: `[m]` inverse variances of the prior.
        scale: `[m]` approximate standard errors of the coefficients, as a preconditioner.
        minimum: `[m]` lower bounds.
        weights: of the examples.
        label_frequency: the probability that a true example is labelled (Elkan and Noto 2008).
    """
    from scipy import optimize

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        delta = parameters * scale
        positive = sigmoid(design @ (prior + delta)).clip(1e-30, 1 - 1e-12)
        unlabelled = 1 - label_frequency * positive
        loss = -np.sum(weights * np.log(np.where(labels, positive, unlabelled)))
        residuals = np.where(labels, -1, label_frequency * positive / unlabelled)
        gradient = (weights * (1 - positive) * residuals) @ design + precision * delta
        return loss + precision @ delta**2 / 2, gradient * scale

    bounds = optimize.Bounds((minimum - prior) / scale)
    result = optimize.minimize(
        compute_loss, 0 * scale, jac=True, bounds=bounds, options={"ftol": 1e-6}
    )
    return prior + result.x * scale


def fit_platt_scaling(
    scores: np.ndarray,
    labels: np.ndarray,
    relations: np.ndarray,
    num_relations: int,
    weights: np.ndarray | float = 1.0,
    label_frequency: np.ndarray | float = 1.0,
    are_logits: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Fits a logistic regression for each relation, shrunk towards the pooled one.

    Args:
        scores: `[n, m]` inputs.
        labels: bool `[n]`.
        relations: `[n]` ids. A relation with few or no examples gets about the pooled curve.
        num_relations: the number of curves.
        weights: of the examples.
        label_frequency: the probability that a true example is labelled.
        are_logits: the scores sum to about the log-odds already, so the curves differ little.

    Returns:
        `[num_relations, m]` positive slopes and `[num_relations]` intercepts.
    """
    from scipy import sparse

    mean, std = scores.mean(0, dtype=float), scores.std(0, dtype=float)
    mean, std = (0 * mean, 1 + 0 * std) if are_logits else (mean, np.where(std > 0, std, 1.0))
    inputs = np.column_stack([(scores - mean) / std, np.ones(len(scores))])
    width = inputs.shape[1]

    def maximize_posterior(groups: np.ndarray, prior: np.ndarray, precisions: tuple) -> np.ndarray:
        columns = (groups[:, None] * width + np.arange(width)).ravel()
        starts = np.arange(len(inputs) + 1) * width
        design = sparse.csr_array((inputs.ravel(), columns, starts), (len(inputs), prior.size))
        precision = np.resize(np.repeat(precisions, [width - 1, 1]), prior.size)
        scale = (np.repeat(np.bincount(groups, labels, len(prior)), width) / 4 + precision) ** -0.5
        minimum = np.resize([*[_MIN_SLOPE] * (width - 1), -np.inf], prior.size)
        return fit_logistic_regression(
            design, labels, prior.ravel(), precision, scale, minimum, weights, label_frequency
        ).reshape(prior.shape)

    initial = np.append(np.full(width - 1, 1 if are_logits else 1 / (width - 1)), 0)[None]
    pooled = maximize_posterior(np.zeros_like(relations), initial, _POOLED_PRECISIONS)
    precisions = _LOGIT_PRECISIONS if are_logits else _RELATION_PRECISIONS
    curves = maximize_posterior(relations, pooled.repeat(num_relations, 0), precisions)
    slopes = curves[:, :-1] / std
    return slopes, curves[:, -1] - slopes @ mean
