"""Intensity windows, which map high-bit-depth values (12-bit, 16-bit, signed, float) to 8 bits.

A window applies to a whole domain, because scaling each file separately would erase the differences between files.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from advstyle.errors import InputError

SAMPLE_TYPES = ("uint", "int", "float")
FULL_SCALES = (1.0, 255.0, 1023.0, 4095.0, 16383.0, 65535.0)
_OVERSHOOT = 0.05  # the fraction of a full scale by which highlights and ringing may exceed it
_MIN_SCALE_FRACTION = 1 / 5  # values that cover less of a full scale get their own range as the window
_MIN_WINDOW_FRACTION = 1 / 8  # compatible values cover at least 32 gray levels
_MIN_UNCLIPPED_FRACTION = 0.9  # of the value range, for a compatible window
_MAX_SAMPLE_COUNT = 1 << 18

Window = tuple[float, float]
Ranges = Mapping[tuple[int, str], np.ndarray]
"""The `(N, 2)` value ranges of the images, keyed by domain index and sample type."""


@dataclass(frozen=True)
class IntensityRule:
    """The intensity windows of a run, by sample type.

    Attributes:
        source: The windows of the source domains, which apply to all images of their sample type.
        unseen: The target domains' windows for the other sample types. An incompatible one is refitted.
        per_file: Whether each file is scaled separately, as in a run that stored no rule.
        rescales_jpeg2000: Whether gray JPEG 2000 values of 9 to 15 bits are rescaled by Pillow, as in a run whose
            stored rule lacks this key.
    """

    source: dict[str, list[Window]] = field(default_factory=dict)
    unseen: dict[str, list[Window]] = field(default_factory=dict)
    per_file: bool = False
    rescales_jpeg2000: bool = False

    @classmethod
    def fit(cls, training: Ranges, all_ranges: Ranges) -> "IntensityRule":
        """Fit a rule. The sources share one window if it is compatible with all of them."""
        source = {}
        unseen = {}
        for sample_type in SAMPLE_TYPES:
            if spans := _compute_domain_ranges(training, sample_type):
                shared = fit_window((min(low for low, _ in spans), max(high for _, high in spans)))
                is_compatible = all(is_window_compatible(shared, span) for span in spans)
                source[sample_type] = [shared] if is_compatible else _fit_windows(spans)
            elif spans := _compute_domain_ranges(all_ranges, sample_type):
                unseen[sample_type] = _fit_windows(spans)
        return cls(source, unseen)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> "IntensityRule":
        """Parse the result of `to_json`. None is the rule `PER_FILE`."""
        if stored is None:
            return PER_FILE
        source = _parse_windows(stored["source"])
        unseen = _parse_windows(stored["unseen"])
        return cls(source, unseen, rescales_jpeg2000=stored.get("rescales_jpeg2000", True))

    def to_json(self) -> dict[str, Any] | None:
        """Return the rule as a run stores it."""
        if self.per_file:
            return None
        return {"source": self.source, "unseen": self.unseen, "rescales_jpeg2000": self.rescales_jpeg2000}

    def with_window(self, window: Window) -> "IntensityRule":
        """Return a rule that applies `window` to every high-bit-depth image."""
        return replace(
            self, source={sample_type: [_validate_window(window)] for sample_type in SAMPLE_TYPES}, unseen={}
        )

    def with_unseen(self, ranges: Ranges) -> "IntensityRule":
        """Return a rule with one window, chosen for `ranges`, for each sample type that no source has."""
        unseen = dict(self.unseen)
        for (_, sample_type), image_ranges in ranges.items():
            if sample_type not in self.source:
                unseen[sample_type] = [self.choose_window(sample_type, compute_joint_range(image_ranges))]
        return replace(self, unseen=unseen)

    @property
    def has_multiple_windows(self) -> bool:
        """Whether any sample type has several windows."""
        return any(len(windows) > 1 for windows in (self.source | self.unseen).values())

    def get_fixed_window(self, sample_type: str) -> Window | None:
        """Return the window for `sample_type` if it is independent of the images."""
        windows = self.source.get(sample_type, [])
        return windows[0] if len(windows) == 1 else None

    def choose_window(self, sample_type: str, span: Window) -> Window:
        """Return the window for a domain whose values are within `span`."""
        fitted = fit_window(span)
        source_windows = self.source.get(sample_type, [])
        stored = source_windows or self.unseen.get(sample_type, [])
        if fitted in stored:
            return fitted
        if compatible := [window for window in stored if is_window_compatible(window, span)]:
            return min(compatible, key=lambda window: window[1] - window[0])
        return min(source_windows, key=lambda window: math.dist(window, fitted), default=fitted)


PER_FILE = IntensityRule(per_file=True, rescales_jpeg2000=True)


def compute_value_range(values: np.ndarray, no_data: float | None = None) -> Window:
    """Return the minimum and maximum, excluding non-finite values and outlier pixels, or NaN if none remain."""
    step = math.isqrt(values.size // _MAX_SAMPLE_COUNT) + 1
    samples = values[::step, ::step].ravel()
    if no_data is not None:
        samples = samples[samples != no_data]
    if samples.dtype.kind == "f":
        samples = samples[np.abs(samples.astype(np.float64)) < 1e30]  # the largest float often stands for "no data"
    if not samples.size:
        return math.nan, math.nan
    trim_count = min(12 + samples.size // 2000, samples.size // 100)
    ranks = [trim_count, samples.size - 1 - trim_count]
    low, high = np.partition(samples, ranks)[ranks]
    return float(low), float(high)


def compute_joint_range(ranges: np.ndarray) -> Window:
    """Return the union of the `(N, 2)` `ranges`, excluding the most extreme 2%."""
    lows, highs = np.sort(ranges[np.isfinite(ranges).all(axis=1)], axis=0).T
    trim_count = (len(lows) + 40) // 50
    return (float(lows[trim_count]), float(highs[-1 - trim_count])) if len(lows) else (0.0, 0.0)


def fit_window(span: Window) -> Window:
    """Return zero to the standard full scale that contains `span`, or `span` if that has too little contrast."""
    low, high = span
    for white in FULL_SCALES:
        contains_span = low >= -_OVERSHOOT * white and high <= (1 + _OVERSHOOT) * white
        if contains_span and (high == low >= 0 or high - low >= _MIN_SCALE_FRACTION * white):
            return 0.0, white
    return (low, high) if high > low else (low - abs(low), high + abs(high))


def is_window_compatible(window: Window, span: Window) -> bool:
    """Whether values in `span` keep their contrast in `window`, with little clipped."""
    overlap = min(window[1], span[1]) - max(window[0], span[0])
    min_overlap = max(_MIN_UNCLIPPED_FRACTION * (span[1] - span[0]), _MIN_WINDOW_FRACTION * (window[1] - window[0]))
    return overlap >= min_overlap or window == fit_window(span)


def _compute_domain_ranges(ranges: Ranges, sample_type: str) -> list[Window]:
    return [compute_joint_range(values) for (_, group_type), values in ranges.items() if group_type == sample_type]


def _parse_windows(stored: Mapping[str, list[Window]]) -> dict[str, list[Window]]:
    return {sample_type: list(map(_validate_window, windows)) for sample_type, windows in stored.items()}


def _fit_windows(spans: Collection[Window]) -> list[Window]:
    return sorted(set(map(fit_window, spans)))


def _validate_window(window: Window) -> Window:
    black, white = map(float, window)
    if not -math.inf < black < white < math.inf:
        raise InputError(f"`intensity=({black:g}, {white:g})` must rise from black to white, with finite values.")
    return black, white
