"""Fits a linear head to frozen features by logistic regression."""

import numpy as np

_MAX_ITERATIONS = 60
_BIAS_PENALTY = 1e-4  # keeps the bias of a class without samples finite


def compute_balanced_weights(labels: np.ndarray) -> np.ndarray:
    """Return sample weights that sum to 1, with an equal total for each class in `labels`."""
    counts = np.bincount(labels)
    return (1 / (counts[labels] * np.count_nonzero(counts))).astype(np.float32)


def fit_head(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, initial_head: np.ndarray, l2: float
) -> np.ndarray:
    """Minimize the weighted cross-entropy plus an L2 penalty on the distance from `initial_head`.

    scikit-learn's solvers can only penalize the distance from zero, which would discard a head from class names.

    Args:
        features: `(N, D)`.
        labels: `(N,)` class indices.
        weights: `(N,)` sample weights that sum to 1.
        initial_head: `(classes, D + 1)`, with the biases in the last column.
        l2: The weight of the mean squared distance, measured on centered features of unit mean variance.

    Returns:
        The fitted head, in the shape of `initial_head`.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    mean = weights @ features
    scale = np.sqrt((weights @ np.square(features - mean)).mean()) + 1e-12
    inputs = np.column_stack([(features - mean) / scale, np.ones_like(weights)])
    initial_logits = features @ initial_head[:, :-1].T + initial_head[:, -1]
    label_indices = (np.arange(len(labels)), labels)
    penalty = np.append(np.full(features.shape[1], l2 / len(initial_head)), _BIAS_PENALTY)

    def compute_loss_and_gradient(flat_delta: np.ndarray) -> tuple[float, np.ndarray]:
        delta = flat_delta.reshape(initial_head.shape)
        log_probabilities = log_softmax(inputs @ delta.T.astype(np.float32) + initial_logits, axis=1)
        loss = (penalty * delta**2).sum() - weights.astype(float) @ log_probabilities[label_indices]
        logit_gradient = np.exp(log_probabilities)
        logit_gradient[label_indices] -= 1
        gradient = (logit_gradient * weights[:, None]).T @ inputs + 2 * penalty * delta
        return loss, gradient.ravel()

    options = {"maxiter": _MAX_ITERATIONS}
    solution = minimize(
        compute_loss_and_gradient, np.zeros(initial_head.size), jac=True, method="L-BFGS-B", options=options
    )
    delta = solution.x.reshape(initial_head.shape)
    weight_delta = delta[:, :-1] / scale
    head = initial_head + np.column_stack([weight_delta, delta[:, -1] - weight_delta @ mean])
    # The softmax ignores a component that all classes share, and it would reduce 16-bit precision.
    return (head - head.mean(0)).astype(np.float32)
