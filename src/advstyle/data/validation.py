"""Checks for problems in a data set that would make a score wrong or misleading."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from advstyle.data.catalog import Catalog
from advstyle.data.findings import Finding, describe_decode_errors, format_count, format_list, raise_if_fatal
from advstyle.data.image import OmittedContent
from advstyle.data.intensity import IntensityRule, Window, compute_joint_range, fit_window, is_window_compatible
from advstyle.data.scan import Scan, ScannedCatalog, choose_windows
from advstyle.data.split import Split, validate_groups


def validate_dataset(catalog: ScannedCatalog, task_findings: Iterable[Finding]) -> list[Finding]:
    """Return `task_findings` and every other problem of the data that is independent of the source domains."""
    scan = catalog.scan
    findings = [
        *describe_decode_errors(catalog, scan.decode_errors),
        *_get_reader_findings(catalog),
        *task_findings,
        *validate_images(catalog, scan),
    ]
    if not np.isin(catalog.split[catalog.labelled], ("", "train")).any():
        findings.append(Finding("no-training", "No labelled image is available for training.", fatal=True))
    roles = np.where(catalog.split == "", "train", catalog.split)
    roles[np.isin(roles, ("query", "gallery"))] = "test"  # retrieval excludes the query image from its matches
    findings += validate_groups(catalog, roles)
    return findings + list(_find_duplicates(catalog, scan, roles))


def validate_split(catalog: ScannedCatalog, split: Split, task_findings: Iterable[Finding]) -> list[str]:
    """Validate the data of one run.

    Args:
        catalog: The data set.
        split: The run's split.
        task_findings: The results of the task's own checks.

    Returns:
        The warnings, one line each.

    Raises:
        InputError: If a finding prevents training.
    """
    findings = [*_get_reader_findings(catalog), *task_findings]
    if any(finding.fatal for finding in findings):  # a class that was left out may be the cause
        raise_if_fatal([*findings, *(Finding("note", note, fatal=True) for note in catalog.warnings)])
    roles = np.full(len(catalog), "target", dtype="U7")
    roles[split.train] = "train"
    roles[split.val] = "val"
    roles[split.source_test] = "test"
    findings += validate_groups(catalog, roles)
    if not len(split.val) and (groups := split.description.get("groups")):
        summary = f"Too few groups by {groups['column']} to set any aside for validation. `group='none'` ignores them."
        findings.append(Finding("no-validation", summary))
    elif not len(split.val) and not len(split.source_test):
        findings.append(Finding("no-validation", "Too few distinct images to set any aside for validation."))
    findings += validate_images(catalog, catalog.scan)
    findings += _find_duplicates(catalog, catalog.scan, roles)
    separated_count = split.description.get("related", {}).get("separated_count")
    if separated_count and len(split.val):
        summary = (
            f"Validation can read too high: {format_count(separated_count, 'related image')} (frames or copies) make "
            "up most of a class, so they are on both sides of the split. Add images of other scenes."
        )
        findings.append(Finding("related-across-splits", summary))
    return [finding.format_brief() for finding in findings]


def _get_reader_findings(catalog: Catalog) -> list[Finding]:
    return [Finding("note", note) for note in catalog.warnings]


def _find_duplicates(catalog: Catalog, scan: Scan, roles: np.ndarray) -> Iterator[Finding]:
    is_readable = scan.digests != b""
    identical = _group_equal_keys(scan.digests, is_readable)
    near_duplicates = _group_equal_keys(scan.copy_group_indices, is_readable)
    domains = catalog.domain.tolist()
    labels = catalog.label.tolist()
    split_names = roles.tolist()

    def select_one_per_domain(group: list[int]) -> list[int]:
        return list({domains[index]: index for index in group}.values())

    def select_one_per_split(group: list[int]) -> list[int]:
        by_domain: dict[int, dict[str, int]] = defaultdict(dict)
        for index in group:
            by_domain[domains[index]][split_names[index]] = index
        return list(max(by_domain.values(), key=len).values())

    def select_one_per_label(group: list[int]) -> list[int]:
        return list({labels[index]: index for index in group if labels[index] >= 0}.values())

    for issue_type, select_examples, description in (
        ("duplicate-across-domains", select_one_per_domain, "in more than one domain, which can inflate scores"),
        ("duplicate-across-splits", select_one_per_split, "in more than one split, which inflates scores"),
        ("conflicting-labels", select_one_per_label, "under more than one label"),
    ):
        examples = (select_examples(group) for group in identical)
        if cases := [
            format_list([catalog.names[index] for index in indices], " = ") for indices in examples if len(indices) > 1
        ]:
            yield Finding(issue_type, f"{format_count(len(cases), 'identical image')} {description}:", cases)
        examples = (
            indices for indices in map(select_examples, near_duplicates) if len(set(scan.digests[indices].tolist())) > 1
        )
        if cases := [format_list([catalog.names[index] for index in indices], " ~ ") for indices in examples]:
            yield Finding(
                f"near-{issue_type}", f"{format_count(len(cases), 'near-duplicate image')} {description}:", cases
            )


def _group_equal_keys(keys: np.ndarray, readable: np.ndarray) -> list[list[int]]:
    """Return each set of two or more readable images that share a key."""
    _, key, counts = np.unique(keys, return_inverse=True, return_counts=True)
    groups = defaultdict(list)
    for index in np.flatnonzero((counts[key] > 1) & readable).tolist():
        groups[key[index]].append(index)
    return list(groups.values())


_MAX_DARK_FRACTION = 1 / 12  # 12-bit values in a 16-bit window are below this fraction
_SAMPLE_TYPE_NAMES = {"uint": "unsigned", "int": "signed", "float": "float"}


def validate_images(catalog: Catalog, scan: Scan) -> Iterator[Finding]:
    """Yield findings for unread frames and bands, and for values outside their intensity window."""
    for content_name, flag, description in (
        ("frames", OmittedContent.FRAMES, "with several pages or frames, of which only the first is read:"),
        (
            "bands",
            OmittedContent.BANDS,
            "with extra bands. The first three are read as RGB, or the first of two as grey:",
        ),
    ):
        if names := _get_image_names(catalog, np.flatnonzero(scan.records["omitted"] & flag)):
            yield Finding(f"unread-{content_name}", f"{format_count(len(names), 'image')} {description}", names)
    group_indices = scan.group_high_bit_depth(catalog.domain)
    windows = choose_windows(catalog, scan)
    if group_indices and not windows:
        yield Finding(
            "no-intensity-rule",
            "The run stored no intensity rule, so each image of more than 8 bits "
            f"({sum(map(len, group_indices.values())):,} here) is scaled alone, and may be nearly black. "
            "Set `intensity=BLACK WHITE`, or train again.",
        )
    for (domain, sample_type), window in windows.items():
        indices = group_indices[domain, sample_type]
        spans = scan.records["value_range"][indices]
        if not is_window_compatible(window, span := compute_joint_range(spans)):
            black, white = fit_window(span)
            yield Finding(
                "intensity-range",
                f"The {_describe_values(catalog, domain, sample_type)} lie in {_format_range(span)}, another intensity "
                f"range than the run's {_format_range(window)}, so they are clipped or lose their contrast. If they "
                "come from another sensor or bit depth, set their window, as in: "
                f"advstyle evaluate RUN DATA --intensity {black:g} {white:g}",
            )
        elif names := _get_image_names(catalog, indices[_is_outside_window(spans, window)]):
            summary = f"{format_count(len(names), 'image')} nearly black or mostly clipped in the intensity window"
            yield Finding("intensity-outliers", f"{summary} {_format_range(window)}. Check their bit depth:", names)


def get_image_warnings(catalog: Catalog, scan: Scan) -> list[str]:
    """Return the warnings for a trained model's inputs, including windows that had to be fitted to them."""
    rule = catalog.intensity or IntensityRule()
    fitted = [
        f"The run has no intensity window for the {_describe_values(catalog, domain, sample_type)}, so they "
        f"get their own: {_format_range(window)}. To keep it the same whichever images are given, set `intensity`."
        for (domain, sample_type), window in choose_windows(catalog, scan).items()
        if window not in (rule.source.get(sample_type) or rule.unseen.get(sample_type, []))
    ]
    return [*fitted, *(finding.format_brief() for finding in validate_images(catalog, scan))]


def describe_windows(catalog: Catalog, scan: Scan) -> list[str]:
    """Return one line per domain and sample type, with its value range and window."""
    group_indices = scan.group_high_bit_depth(catalog.domain)
    lines = []
    for (domain, sample_type), (black, white) in choose_windows(catalog, scan).items():
        indices = group_indices[domain, sample_type]
        value_range = compute_joint_range(scan.records["value_range"][indices])
        lines.append(
            f"{catalog.domain_names[domain]}: {format_count(len(indices), 'image')} with "
            f"{_SAMPLE_TYPE_NAMES[sample_type]} values in {_format_range(value_range)}. "
            f"The intensity window is {black:g} (black) to {white:g} (white)."
        )
    return lines


def describe_sizes(catalog: Catalog, scan: Scan) -> list[str]:
    """Return one line per domain, with the range of its image sizes as width × height."""
    lines = []
    for domain, name in enumerate(catalog.domain_names):
        sizes = scan.sizes[(catalog.domain == domain) & scan.sizes.all(axis=1)]
        if len(sizes):
            ordered = sizes[np.lexsort((sizes[:, 0], sizes.prod(axis=1, dtype=np.int64)))]
            smallest, median, largest = (f"{width} × {height}" for height, width in ordered[[0, len(sizes) // 2, -1]])
            size_range = smallest if smallest == largest else f"{smallest} to {largest}, median {median}"
            lines.append(f"{name}: {size_range}")
    return lines


def _is_outside_window(spans: np.ndarray, window: Window) -> np.ndarray:
    """Return a mask of the value ranges that `window` renders nearly black or mostly clipped."""
    low, high = ((spans - window[0]) / (window[1] - window[0])).T
    return (high > low) & ((high < _MAX_DARK_FRACTION) | (high.clip(max=1) - low.clip(min=0) < (high - low) / 2))


def _get_image_names(catalog: Catalog, indices: np.ndarray) -> list[str]:
    return [catalog.names[index] for index in indices]


def _describe_values(catalog: Catalog, domain: int, sample_type: str) -> str:
    return f"{_SAMPLE_TYPE_NAMES[sample_type]} values of {catalog.domain_names[domain]}"


def _format_range(span: Window) -> str:
    return f"{span[0]:g} to {span[1]:g}"
