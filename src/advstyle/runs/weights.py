"""Reads and writes safetensors files with a JSON header and a checksum. `load_arrays` does not import PyTorch."""

import json
import logging
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from advstyle.errors import InputError
from advstyle.files import atomic_write_path
from advstyle.runs.formats import FORMAT_VERSION
from advstyle.runs.migrations import has_zeroed_block

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_MAX_HEADER_BYTES = 10**8  # the limit of the safetensors format


def save_tensors(path: Path, tensors: Mapping[str, "Tensor"], **metadata: Any) -> None:
    """Write `tensors` atomically, with the JSON values of `metadata` and a checksum in the header."""
    from safetensors.torch import save

    copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    metadata = {"format_version": FORMAT_VERSION, **metadata, "crc32": _compute_checksum(copies)}
    header = {key: json.dumps(value) for key, value in metadata.items()}
    try:
        with atomic_write_path(path) as temporary_path:
            temporary_path.write_bytes(save(copies, header))  # `save_file` makes a file that only its owner can read
    except OSError as error:
        raise OSError(
            f"Cannot write {path}: {error.strerror}. Fix the cause, and run the same command again."
        ) from error


def read_safetensors_metadata(path: Path) -> dict[str, Any]:
    """Return the metadata of a file from `save_tensors`, or an empty dictionary for any other file."""
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(size, _MAX_HEADER_BYTES)))
        return {key: json.loads(value) for key, value in header["__metadata__"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        logger.debug(f"{path} has no advstyle header: {error!r}")
        return {}


def load_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    """Return the tensors and the metadata of a file from `save_tensors`. Raises `InputError` if it is damaged."""
    from safetensors.torch import load

    return _load_verified(path, load)


def load_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Like `load_tensors`, but return NumPy arrays."""
    return _load_verified(path, safetensors.numpy.load)


def _load_verified(path: Path, load: Callable[[bytes], dict[str, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        tensors = load(path.read_bytes())  # `load_file` takes only paths that are UTF-8
    except (SafetensorError, OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    metadata = read_safetensors_metadata(path)
    if metadata.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{path} is from a newer advstyle. Upgrade to read it.")
    if "crc32" in metadata:
        is_damaged = metadata["crc32"] != _compute_checksum(tensors)
    else:
        keys = [
            key for key, tensor in tensors.items() if key == "digests" or (tensor.ndim > 1 and key.endswith("weight"))
        ]
        is_damaged = any(has_zeroed_block(bytes(get_tensor_bytes(tensors[key]))) for key in keys)
    if is_damaged:
        raise InputError(f"{path} is damaged, as after a power failure or an incomplete copy. Restore it from a copy.")
    return tensors, metadata


def get_tensor_bytes(tensor: "Tensor | np.ndarray") -> memoryview:
    """Return the memory of a contiguous CPU tensor or array, without a copy."""
    if isinstance(tensor, np.ndarray):
        return tensor.reshape(-1).view(np.uint8).data
    import torch

    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def _compute_checksum(tensors: Mapping[str, Any]) -> int:
    total = 0
    for key in sorted(tensors):
        total = zlib.crc32(get_tensor_bytes(tensors[key]), total)
    return total
