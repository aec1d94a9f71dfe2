"""Train an Ultralytics model with style layers.

`YOLO.train` builds a new network, and pickles that network into its checkpoints. A subclass of the trainer therefore
attaches the layers to the new network, and removes them from the saved copy.
"""

import copy
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from advstyle import placement
from advstyle.errors import InputError
from advstyle.integrations import averages
from advstyle.layers.advstyle import get_style_parameters
from advstyle.placement.subclass import wrap_method

AttachFunction = Callable[[nn.Module], placement.Attachment]
#: The state dict of each layer, by insertion point.
LayerStates = dict[str, dict[str, Tensor]]

#: With style layers, older releases fail under AMP and on multiple GPUs.
_MIN_VERSION = "8.4.190"
#: The attribute of a saved network that holds its `LayerStates`.
_STATE_ATTRIBUTE = "advstyle_state"
#: The attribute of a network that holds its `_TrainingSetup`.
_SETUP_ATTRIBUTE = "_advstyle_training_setup"


@dataclass(frozen=True)
class _TrainingSetup:
    """Marks a network for training with style layers.

    Attributes:
        attach_layers: Attaches the layers to the network that the trainer builds.
        sites: The result of the user's `attach` call. Its layers receive the trained state.
    """

    attach_layers: AttachFunction
    sites: placement.Attachment

    def __deepcopy__(self, memo: dict[int, Any]) -> "_TrainingSetup":
        return _TrainingSetup(self.attach_layers, copy.deepcopy(self.sites, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty mapping, so that a network saved after training loads without this package."""
        return OrderedDict, ()


def get_network(model: Any) -> nn.Module | None:
    """Return the network of a `YOLO` or other Ultralytics model, such a network itself, or else None."""
    if "ultralytics.engine.model" not in sys.modules:
        return None
    if isinstance(model, sys.modules["ultralytics.engine.model"].Model):
        return model.model
    return model if isinstance(model, sys.modules["ultralytics.nn.tasks"].BaseModel) else None


def attach_for_training(network: nn.Module, attach_layers: AttachFunction) -> placement.Attachment:
    """Attach style layers to `network`, and to each network that `YOLO.train` builds to replace it.

    Args:
        network: The result of `get_network`.
        attach_layers: Attaches the layers to one network.

    Returns:
        The insertion points in `network`.

    Raises:
        InputError: The installed Ultralytics is too old, or `attach_layers` fails.
    """
    _check_version(sys.modules["ultralytics"].__version__)
    sites = attach_layers(network)
    if not sites:
        remove_training_setup(network)
        return sites
    averages.enable_weight_averaging(network)
    vars(network)[_SETUP_ATTRIBUTE] = _TrainingSetup(attach_layers, sites)
    # A network has no reference to the `YOLO` that contains it, so the class is wrapped instead of the instance.
    wrap_method(sys.modules["ultralytics.engine.model"].Model, "train", _train_with_layers)
    return sites


def remove_training_setup(model: nn.Module) -> None:
    """Make `YOLO.train` run without style layers for every network in `model`."""
    for module in model.modules():
        vars(module).pop(_SETUP_ATTRIBUTE, None)


def _check_version(version: str) -> None:
    def parse_version(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)[:3]]

    if parse_version(version) < parse_version(_MIN_VERSION):
        raise InputError(
            f"attach requires ultralytics>={_MIN_VERSION}, but {version} is installed, which fails under AMP and on "
            "multiple GPUs. Run `pip install --upgrade ultralytics`."
        )


def _train_with_layers(train: Callable[..., Any], yolo: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap `Model.train(trainer=None, **kwargs)`. A model without a `_TrainingSetup` trains unchanged."""
    setup = getattr(yolo.model, _SETUP_ATTRIBUTE, None)
    if not isinstance(setup, _TrainingSetup):
        return train(yolo, *args, **kwargs)

    custom_trainer = args[0] if args else kwargs.pop("trainer", None)
    base_trainer = custom_trainer or yolo.task_map[yolo.task]["trainer"]
    try:
        metrics = train(yolo, trainer=_create_trainer_class(base_trainer, setup.attach_layers), **kwargs)
    finally:
        if isinstance(yolo.model, nn.Module):
            vars(yolo.model)[_SETUP_ATTRIBUTE] = setup  # `train` has replaced `yolo.model`
    trained_states = getattr(yolo.model, _STATE_ATTRIBUTE, {})
    for site in setup.sites:
        site.layer.load_state_dict(trained_states.get(site.name, {}), strict=False)
    return metrics


def _create_trainer_class(base: Any, attach_layers: AttachFunction) -> Any:
    """Subclass the trainer. Callbacks would run too late in the worker processes of a multi-GPU run."""

    class Trainer(base):
        def setup_model(self) -> Any:
            checkpoint = super().setup_model()
            network: Any = getattr(self.model, "student_model", self.model)  # distillation wraps the network
            _freeze_blocks(network, self.args.freeze)
            sites = attach_layers(_remove_layers(network))
            self.style_layers = {site.name: site.layer for site in sites}
            return checkpoint

        def build_optimizer(self, *args: Any, **kwargs: Any) -> Any:
            # The trainer freezes parameters by name prefix, which includes `sigma` after the last frozen block.
            for parameter in get_style_parameters(self.model):
                parameter.requires_grad_(True)
            return super().build_optimizer(*args, **kwargs)

        def save_model(self) -> Any:
            ema_network = self.ema.ema
            saved_network = _remove_layers(copy.deepcopy(ema_network))
            setattr(saved_network, _STATE_ATTRIBUTE, _get_layer_states(self.style_layers))
            self.ema.ema = saved_network
            try:
                return super().save_model()
            finally:
                ema_network.load_state_dict(saved_network.state_dict())  # `save_model` repairs non-finite weights
                self.ema.ema = ema_network

        def _load_checkpoint_state(self, checkpoint: dict[str, Any]) -> Any:
            """Restore the layers on resume and on recovery from a NaN loss, before the EMA is copied from the model."""
            _load_layer_states(self.style_layers, getattr(checkpoint.get("ema"), _STATE_ATTRIBUTE, {}))
            return super()._load_checkpoint_state(checkpoint)

    Trainer.__name__ = base.__name__
    return Trainer


def _freeze_blocks(network: Any, freeze: int | list[int | str] | None) -> None:
    """Apply the `freeze` argument earlier than the trainer does, because the insertion points depend on it."""
    frozen_indices = range(freeze) if isinstance(freeze, int) else freeze or []
    frozen_names = {str(index) for index in frozen_indices}
    for index, block in enumerate(network.model):
        if str(index) in frozen_names:
            block.requires_grad_(False)


def _remove_layers(network: nn.Module) -> nn.Module:
    placement.detach(network)
    averages.restore_module_order(network)
    remove_training_setup(network)
    return network


def _get_layer_states(layers: Mapping[str, nn.Module]) -> LayerStates:
    """Return CPU copies, with zero (the initial value of `sigma`) for non-finite values, so that recovery succeeds."""
    return {
        name: {key: value.cpu().nan_to_num(0, 0, 0) for key, value in layer.state_dict().items()}
        for name, layer in layers.items()
    }


def _load_layer_states(layers: Mapping[str, nn.Module], saved_states: LayerStates) -> None:
    saved_keys = {name: set(state) for name, state in saved_states.items()}
    expected_keys = {name: set(layer.state_dict()) for name, layer in layers.items()}
    if saved_keys != expected_keys:
        saved_description = f"style layers at {', '.join(saved_states)}" if saved_states else "no style layers"
        raise InputError(
            f"Cannot resume: the run began with {saved_description}, which does not match the layers now attached at "
            f"{', '.join(layers)}. Call attach with the original arguments, or train without `resume`."
        )
    for name, layer in layers.items():
        layer.load_state_dict(saved_states[name])
