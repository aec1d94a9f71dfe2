"""Converts a trained model to ONNX: the file of `export`, and the graph that `predict` runs without PyTorch.

Either is written only if ONNX Runtime reproduces PyTorch's outputs from it.
"""

import hashlib
import importlib
import json
import logging
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from advstyle import __version__
from advstyle.data import cache
from advstyle.devices import allow_cudnn_tf32
from advstyle.errors import AdvStyleError, InputError, format_exception_message
from advstyle.files import atomic_write_path
from advstyle.inference.loading import LoadedRun, load_run
from advstyle.inference.onnx_runtime import (
    GRAPH_INPUT,
    ONNX_PACKAGES,
    Graph,
    find_missing_packages,
    get_graph_identity,
    import_onnxruntime,
)
from advstyle.models.backbones import Normalize, to_unit_range
from advstyle.runs import formats
from advstyle.runs.weights import save_tensors

logger = logging.getLogger(__name__)

# The largest accepted difference from PyTorch, as a fraction of the largest output.
_EXPORT_TOLERANCE = 1e-3
_GRAPH_TOLERANCE = 1e-4
_MAX_PROTOBUF_BYTES = 2**31
_REMEDY = "Nothing was written. Use `format='safetensors'`."


class _PixelClassifier(nn.Module):
    """A run's model with its normalization, which takes uint8 `(B, H, W, 3)` pixels."""

    def __init__(self, run: LoadedRun) -> None:
        super().__init__()
        self.normalize = Normalize(run.preprocessing)
        self.model = run.model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(self.normalize(to_unit_range(pixels)))


def write_onnx(run: LoadedRun, path: Path, output_name: str, metadata: dict[str, Any]) -> None:
    """Write a self-contained ONNX file, whose input `images` is normalized float32 `(batch, 3, H, W)`.

    Args:
        run: The model, on the CPU.
        path: The file to write.
        output_name: The name of the graph's output.
        metadata: JSON values for the file's metadata.

    Raises:
        AdvStyleError: If the model is too large, cannot be converted, or gives other outputs after conversion.
    """
    if sum(tensor.nbytes for tensor in run.model.state_dict().values()) >= _MAX_PROTOBUF_BYTES:
        raise InputError(f"One ONNX file holds at most 2 GB of weights. {_REMEDY}")
    noise = torch.rand(3, 3, *run.preprocessing.size, generator=torch.Generator().manual_seed(0))
    images = Normalize(run.preprocessing)(noise).contiguous()
    try:
        model = _convert_model(run.model, images[:2], "images", output_name, dynamic_shapes=({0: "batch"},))
    except torch.onnx.OnnxExporterError as error:
        reason = format_exception_message(error.__cause__ or error)
        raise AdvStyleError(f"PyTorch cannot convert this model to ONNX: {reason} {_REMEDY}") from error
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    with atomic_write_path(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
        difference = _measure_export_error(run.model, temporary_path, [images[:1], images])
        if not difference <= _EXPORT_TOLERANCE:
            raise AdvStyleError(
                f"The ONNX model differs from PyTorch by {difference:.2g} of its largest output. {_REMEDY}"
            )
    logger.info(f"onnxruntime agrees with PyTorch to {difference:.1g} of the largest output.")


def read_onnx_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of an ONNX file, or an empty dictionary for any other file."""
    try:
        model = importlib.import_module("onnx").load_from_string(path.read_bytes())
    except Exception as error:  # protobuf has its own exception types, and `onnx` may be absent
        logger.debug(f"{path} is not readable as ONNX: {format_exception_message(error)}")
        return {}
    return {entry.key: entry.value for entry in model.metadata_props}


def write_graph(run_directory: Path) -> None:
    """Write a classifier's `graph.safetensors`. If that is not possible, `predict` uses PyTorch for this run."""
    if missing_packages := find_missing_packages(*ONNX_PACKAGES):
        logger.debug(f"No prediction graph is written without {', '.join(missing_packages)}.")
        return
    run = load_run(run_directory, "cpu", "float32")
    network = _PixelClassifier(run).eval()
    shape = (1, *run.preprocessing.size, 3)
    pixels = torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    state = run.model.state_dict()
    identity = get_graph_identity(run.metadata)
    try:
        with FlopCounterMode(display=False) as counter:
            expected = network(pixels).detach().numpy()
        graph, weight_keys = _get_weightless_graph(network, torch.zeros_like(pixels), identity, state.keys())
        actual = Graph(graph, {key: state[key].numpy() for key in weight_keys})(pixels[0].numpy())
    except Exception as error:  # the exporter and the runtime each have their own exception types
        logger.info(
            f"`predict` will use PyTorch, because the ONNX conversion failed: {format_exception_message(error)}"
        )
        return
    if not _compute_relative_error(actual, expected) <= _GRAPH_TOLERANCE:
        logger.info("`predict` will use PyTorch, because the ONNX graph gives other outputs.")
        return
    tensors = {"onnx": torch.frombuffer(bytearray(graph), dtype=torch.uint8)}
    flops = counter.get_total_flops()
    save_tensors(run_directory / formats.GRAPH_FILE, tensors, identity=identity, weights=weight_keys, flops=flops)


def _convert_model(model: nn.Module, example: Tensor, input_name: str, output_name: str, **options: Any) -> Any:
    """Return the `onnx.ModelProto` of `model`. `options` are those of `torch.onnx.export`."""
    # The exporter raises if cuDNN's TF32 setting differs between convolutions and RNNs.
    with _suppress_exporter_warnings(), allow_cudnn_tf32(True):
        program: Any = torch.onnx.export(
            model, (example,), input_names=[input_name], output_names=[output_name], verbose=False, **options
        )
        proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, which contain local paths
    return proto


def _get_weightless_graph(
    network: _PixelClassifier, example: Tensor, identity: list[Any], state_keys: Collection[str]
) -> tuple[bytes, list[str]]:
    """Return the serialized graph, and the state dict keys that it references as external data.

    The conversion takes seconds and depends only on the architecture, so it is cached.
    """
    import onnx

    versions = [__version__, *map(version, ("torch", "timm", "onnxscript"))]
    cache_path = cache.get_entry_path(f"{hashlib.sha256(ascii((identity, versions)).encode()).hexdigest()}.onnx")
    graph = cache.load_entry(cache_path)
    if graph is None:
        # Without optimization, no weight is folded into another or renamed.
        model = _convert_model(network, example, GRAPH_INPUT, "logits", optimize=False)
        _externalize_weights(model.graph, state_keys)
        graph = model.SerializeToString()
        cache.save_entry(cache_path, graph)
    initializers = onnx.load_from_string(graph).graph.initializer
    return graph, [tensor.name for tensor in initializers if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _externalize_weights(graph: Any, state_keys: Collection[str]) -> None:
    """Replace each weight in `graph` with a reference under its state dict key, and drop the unused ones."""
    import onnx

    keys_by_name = {f"model.{key}": key for key in state_keys}
    used_names = {name for node in graph.node for name in node.input}
    for tensor in list(graph.initializer):
        if tensor.name not in used_names:
            graph.initializer.remove(tensor)
        elif tensor.name in keys_by_name:
            tensor.name = keys_by_name[tensor.name]
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=formats.MODEL_FILE)
    for node in graph.node:
        node.input[:] = [keys_by_name.get(name, name) for name in node.input]
    del graph.value_info[:]
    del graph.metadata_props[:]


@torch.no_grad()
def _measure_export_error(model: nn.Module, path: Path, batches: list[Tensor]) -> float:
    onnxruntime = import_onnxruntime()
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        actual = np.concatenate([session.run(None, {"images": batch.numpy()})[0] for batch in batches])
    except Exception as error:  # the runtime's exceptions share no narrower base class
        raise AdvStyleError(f"onnxruntime cannot run the converted model: {error}. {_REMEDY}") from error
    return _compute_relative_error(actual, torch.cat([model(batch) for batch in batches]).numpy())


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-6))


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """The exporter warns about its own internals. The comparison with PyTorch finds what affects the user."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
