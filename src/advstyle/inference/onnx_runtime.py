"""Predicts with ONNX Runtime, without importing PyTorch, which takes longer than predicting a hundred images.

A classifier's `graph.safetensors` holds its ONNX graph without weights. They are read from `model.safetensors`.
"""

import importlib.util
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from advstyle.errors import InputError, format_exception_message
from advstyle.models.preprocessing import Preprocessing
from advstyle.runs import formats
from advstyle.runs.weights import load_arrays, read_safetensors_metadata
from advstyle.runtime import count_cores, map_ordered
from advstyle.tasks.classification.decision import Decision

logger = logging.getLogger(__name__)

ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
GRAPH_INPUT = "pixels"
# Below this many operations per core, the start-up of a GPU or of PyTorch's 16-bit kernels outweighs their speed.
_SMALL_JOB_FLOPS = 7e11


class Graph:
    """An ONNX Runtime session that maps uint8 `(H, W, 3)` pixels to float32 logits.

    Args:
        onnx: The serialized graph.
        weights: The arrays that the graph references as external data.
    """

    def __init__(self, onnx: bytes, weights: Mapping[str, np.ndarray]) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # each thread runs whole images, so none waits for another
        options.log_severity_level = 4  # errors are also raised
        self._weights = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
        options.add_external_initializers(list(weights), self._weights)
        self._session = onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Return the `(1, classes)` logits of one image."""
        return self._session.run(None, {GRAPH_INPUT: pixels[None]})[0]

    def predict_batches[Key](self, images: Iterable[tuple[Key, np.ndarray]]) -> Iterator[tuple[list[Key], np.ndarray]]:
        """Yield the key and the logits of each `(key, pixels)` pair, computed on all cores."""
        return map_ordered(lambda image: ([image[0]], self(image[1])), images, chunk=2)


class GraphClassifier(NamedTuple):
    """Everything that `predict` needs to run a classifier without PyTorch."""

    graph: Graph
    preprocessing: Preprocessing
    decision: Decision


def load_graph(run: Path, image_count: int, device: str, precision: str) -> GraphClassifier | None:
    """Load a run's graph, if it has a valid one and ONNX Runtime is the faster choice.

    Args:
        run: The run directory.
        image_count: The number of images to predict.
        device: The requested device.
        precision: The requested precision.

    Returns:
        The classifier, or None. The caller then loads the run with PyTorch, which reports any damage.
    """
    if find_missing_packages("onnxruntime"):
        return None
    try:
        metadata = formats.read_metadata(run)
        header = read_safetensors_metadata(run / formats.GRAPH_FILE)
        if header.get("identity") != get_graph_identity(metadata):
            return None
        if not _should_use_graph(image_count * header["flops"], device, precision):
            return None
        weights = load_arrays(run / formats.MODEL_FILE)[0]
        onnx = load_arrays(run / formats.GRAPH_FILE)[0]["onnx"].tobytes()
        graph = Graph(onnx, {key: weights[key] for key in header["weights"]})
        preprocessing = Preprocessing.from_json(metadata["preprocessing"])
        return GraphClassifier(graph, preprocessing, Decision.from_metadata(metadata))
    except Exception as error:  # the runtime's exceptions share no narrower base class
        logger.info(f"Predicting with PyTorch, because the ONNX graph did not load: {format_exception_message(error)}")
        return None


def get_graph_identity(metadata: formats.RunMetadata) -> list[Any]:
    """Return the values of `run.json` that determine the graph. A graph with other values is not used."""
    preprocessing = [list(metadata["preprocessing"][name]) for name in ("size", "mean", "std")]
    return [metadata["settings"]["backbone"], metadata.get("architecture"), len(metadata["classes"]), preprocessing]


def find_missing_packages(*names: str) -> list[str]:
    """Return those of the import names in `names` that are not installed, without importing any."""
    return [name for name in names if importlib.util.find_spec(name) is None]


def require_onnx_extra() -> None:
    """Check that the packages for ONNX export are installed.

    Raises:
        InputError: If one is missing. `onnxruntime-gpu` counts as `onnxruntime`.
    """
    missing_packages = find_missing_packages(*ONNX_PACKAGES)
    if not missing_packages:
        return
    if "onnxruntime" in missing_packages:
        remedy = (
            'Install the onnx extra, with pip install ".[onnx]" in the clone. '
            "If ONNX Runtime has no build for this Python version, export the run from Python 3.14."
        )
    else:  # the extra would overwrite an installed onnxruntime-gpu
        remedy = f"To keep the installed ONNX Runtime, skip the onnx extra: pip install {' '.join(missing_packages)}."
    raise InputError(
        f"ONNX export needs packages that are not installed: {', '.join(missing_packages)}. {remedy} "
        "The safetensors format needs no other package."
    )


def import_onnxruntime() -> Any:
    """Return the `onnxruntime` module, with its telemetry events disabled.

    The environment variable from `disable_telemetry` does not reach a runtime that the caller initialized earlier,
    nor the builds that use Windows event tracing.
    """
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _should_use_graph(flops: float, device: str, precision: str) -> bool:
    if device not in ("auto", "cpu") or precision not in ("auto", "float32"):
        return False
    if (device, precision) == ("cpu", "float32") or flops <= _SMALL_JOB_FLOPS * count_cores():
        return True
    from advstyle.devices import DeviceContext  # imports PyTorch

    hardware = DeviceContext.create(device, precision).describe()
    return (hardware["device"], hardware["precision"]) == ("cpu", "float32")
