import numpy as np
import pytest
from scipy.stats import norm

from advstyle import InputError
from advstyle.metrics.distribution_shift import compute_a_distance


@pytest.mark.slow
@pytest.mark.parametrize("mean_shift", [0, 1.5, 12])
def test_a_distance_matches_bayes_error_for_unbalanced_sorted_unscaled_data(mean_shift):
    rng = np.random.default_rng(0)
    first = rng.normal(size=(500, 5))
    second = rng.normal(size=(4000, 5))
    second[:, 0] += mean_shift
    second = second[np.argsort(second[:, 1])]
    scale = np.array([1e-3, 1, 1, 1, 1e3])
    bayes_error = norm.cdf(-mean_shift / 2)
    assert compute_a_distance(first * scale, second * scale) == pytest.approx(2 * (1 - 2 * bayes_error), abs=0.15)


def test_too_few_samples_raise_input_error():
    with pytest.raises(InputError, match="at least"):
        compute_a_distance(np.zeros((3, 2)), np.zeros((30, 2)))
