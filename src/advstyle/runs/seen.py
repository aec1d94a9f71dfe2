"""Records which images a model has seen, so that they are recognized later under any name.

An image is identified by a 60-bit hash of its pixel digest. `seen.safetensors` holds up to three sets of hashes:

    digests   the images that the model trained on, including those of the run that it started from
    adapted   the unlabeled images that `adapt` used
    markers   the images of every earlier adaptation, inherited through warm starts
"""

import base64
import logging
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from advstyle.runs import formats
from advstyle.runs.weights import load_arrays, save_tensors

logger = logging.getLogger(__name__)

_MIN_SEEN_FRACTION = 0.5


def write_seen(
    run: Path,
    digests: np.ndarray,
    inherited: np.ndarray,
    adapted: np.ndarray | None = None,
    markers: np.ndarray | None = None,
) -> None:
    """Write a run's `seen.safetensors`.

    Args:
        run: The run directory.
        digests: The digests of the training images.
        inherited: The `read_seen` result of the run that this one started from.
        adapted: The digests of the unlabeled images of an adaptation.
        markers: The `read_adaptation_markers` result of the run that this one started from.
    """
    import torch

    hashes = {"digests": np.union1d(_shorten_digests(digests), inherited)}
    if adapted is not None:
        hashes["adapted"] = _shorten_digests(adapted)
    if markers is not None and len(markers):
        hashes["markers"] = markers
    save_tensors(run / formats.SEEN_FILE, {key: torch.tensor(values) for key, values in hashes.items()})


def read_seen(run: Path) -> np.ndarray:
    """Return the hashes of the images that the run trained on."""
    if not (run / formats.SEEN_FILE).exists():
        logger.warning(f"{run} has no {formats.SEEN_FILE}, so its training images cannot be recognized.")
    return _read_hashes(run, "digests")


def read_adapted(run: Path) -> np.ndarray:
    """Return the hashes of the unlabeled images that the run was adapted to."""
    return _read_hashes(run, "adapted")


def read_adaptation_markers(run: Path, metadata: formats.RunMetadata) -> np.ndarray:
    """Return the hashes of which a single match excludes a domain from the target domains.

    `adapt` records only a sample of a large domain, so the fraction of matches says nothing about that domain.
    """
    markers = np.union1d(_read_hashes(run, "markers"), read_adapted(run))
    if "adaptation" in metadata:  # its labeled images are stored with the training images
        markers = np.union1d(markers, _read_hashes(run, "digests"))
    return markers


def get_lineage(run: Path, metadata: formats.RunMetadata) -> dict[str, Any]:
    """Return the header entries with which a weights file records, outside its run, what the model has seen."""
    seen = np.union1d(_read_hashes(run, "digests"), read_adapted(run))
    return {
        "sources": sorted({*formats.get_trained_domains(metadata), *_get_adapted_domains(metadata)}),
        "seen_hashes": _encode_hashes(seen),
        "marker_hashes": _encode_hashes(read_adaptation_markers(run, metadata)),
    }


def parse_lineage(header: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the seen hashes and the adaptation markers of a `get_lineage` result. Absent entries are empty."""
    seen = np.frombuffer(base64.b64decode(header.get("seen_hashes", "")), "<i8")
    markers = np.frombuffer(base64.b64decode(header.get("marker_hashes", "")), "<i8")
    return seen, markers


def match_training_hashes(digests: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the image `digests` that are among `hashes`."""
    if not len(hashes):
        return np.zeros(len(digests), dtype=bool)
    return np.isin(_shorten_digests(digests), hashes)


def is_mostly_seen(mask: np.ndarray) -> bool:
    """Return whether a domain was trained on, as opposed to containing a few duplicates of training images."""
    return bool(mask.mean() >= _MIN_SEEN_FRACTION)


def _get_adapted_domains(metadata: formats.RunMetadata) -> set[str]:
    """Return the name of the directory that an adaptation's images came from. Hashes miss its other images."""
    if "adaptation" not in metadata:
        return set()
    domains = set()
    for names in (metadata["adaptation"]["images"], metadata["adaptation"]["labelled"]):
        parents = [Path(name).parent.parts for name in names]
        levels = takewhile(lambda parts: len(set(parts)) == 1, zip(*parents, strict=False))
        shared_parts = [parts[0] for parts in levels if parts[0] not in metadata["classes"]]
        domains.update(shared_parts[-1:])
    return domains


def _read_hashes(run: Path, key: str) -> np.ndarray:
    path = run / formats.SEEN_FILE
    arrays = load_arrays(path)[0] if path.exists() else {}
    return arrays.get(key, np.zeros(0, np.int64))


def _encode_hashes(hashes: np.ndarray) -> str:
    return base64.b64encode(hashes.astype("<i8").tobytes()).decode()


def _shorten_digests(digests: np.ndarray) -> np.ndarray:
    """Return the first 60 bits of each hexadecimal digest."""
    return np.array([int(digest[:15], 16) for digest in digests.tolist()], dtype=np.int64)
