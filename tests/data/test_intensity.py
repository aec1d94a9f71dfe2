import numpy as np
import pytest

from advstyle.data.intensity import IntensityRule, compute_joint_range, fit_window, is_window_compatible


@pytest.mark.parametrize(
    ("span", "window"),
    [
        ((3, 4000), (0, 4095)),
        ((10, 120), (0, 255)),
        ((-0.01, 1.02), (0, 1)),
        ((900, 60000), (0, 65535)),
        ((29000, 31000), (29000, 31000)),
        ((-1000, 400), (-1000, 400)),
        ((0.001, 0.004), (0.001, 0.004)),
        ((0, 0), (0, 1)),
        ((-5, -5), (-10, 0)),
    ],
)
def test_fit_window_returns_full_scale_or_value_range(span, window):
    assert fit_window(span) == window
    assert is_window_compatible(window, span)


def test_joint_range_excludes_outlier_image():
    assert compute_joint_range(np.array([(5, 4000)] * 10 + [(0, 65535), (np.nan, np.nan)])) == (5, 4000)


def make_ranges(*spans):
    return {(domain, "uint"): np.array([span]) for domain, span in enumerate(spans)}


def test_sources_share_a_window_unless_their_depths_differ():
    assert IntensityRule.fit(make_ranges((0, 900), (0, 4000)), make_ranges((0, 60000))) == IntensityRule(
        {"uint": [(0, 4095)]}
    )
    rule = IntensityRule.fit(make_ranges((0, 4000), (0, 60000)), {})
    assert [rule.choose_window("uint", (0, high))[1] for high in (10, 900, 4000, 9000, 1e6)] == [4095] * 3 + [65535] * 2


def test_target_window_is_reused_if_compatible():
    rule = IntensityRule.fit({}, make_ranges((0, 4000)))
    assert [rule.choose_window("uint", (0, high))[1] for high in (900, 60000)] == [4095, 65535]
    assert IntensityRule.from_json(rule.to_json()) == rule
