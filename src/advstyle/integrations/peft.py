"""Save and load the style layers together with a PEFT adapter.

`hotswap_adapter` rejects an adapter file that has any tensors other than the adapter's. The layers'
tensors are therefore stored in a separate file in the adapter's directory.

Pickles refer to `_saving_layers`.
"""

import logging
import sys
from pathlib import Path
from typing import Any

from torch import nn

from advstyle.files import atomic_write_path
from advstyle.placement.host import find_layer_prefixes
from advstyle.placement.subclass import Methods, extend_module, remove_extension

logger = logging.getLogger(__name__)

_LAYERS_FILENAME = "advstyle.safetensors"


def enable_layer_saving(model: nn.Module) -> None:
    """Make `save_pretrained` and `load_adapter` of each `PeftModel` in `model` include the style layers."""
    for peft_model in _find_peft_models(model):
        extend_module(peft_model, _saving_layers)


def disable_layer_saving(model: nn.Module) -> None:
    """Undo `enable_layer_saving`."""
    for peft_model in _find_peft_models(model):
        remove_extension(peft_model, _saving_layers)


def _find_peft_models(model: nn.Module) -> list[nn.Module]:
    peft = sys.modules.get("peft.peft_model")
    if peft is None:
        return []
    return [module for module in model.modules() if isinstance(module, peft.PeftModel)]


def _saving_layers(base: Any) -> Methods:
    """Return the overrides for `base`, which is `PeftModel` or a subclass."""
    from safetensors.torch import load_file, save_file  # imported late, because `attach` requires only PyTorch

    def save_pretrained(
        self: Any,
        save_directory: str,
        safe_serialization: bool = True,
        selected_adapters: list[str] | None = None,
        save_embedding_layers: str | bool = "auto",
        is_main_process: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # A trainer passes the gathered state of a sharded model.
        state = kwargs.pop("state_dict", None) or self.state_dict()
        layer_prefixes = find_layer_prefixes(self)
        layer_state = {key: value for key, value in state.items() if key.startswith(layer_prefixes)}
        # PEFT would save a style layer that is a child of a LoRA layer as a part of the adapter.
        model_state = {key: value for key, value in state.items() if key not in layer_state}
        options = (safe_serialization, selected_adapters, save_embedding_layers, is_main_process, *args)
        base.save_pretrained(self, save_directory, *options, state_dict=model_state, **kwargs)
        if not is_main_process:
            return
        tensors = {key: value.to("cpu", copy=True) for key, value in layer_state.items()}
        adapter_names = self.peft_config if selected_adapters is None else selected_adapters
        for adapter_name in adapter_names:
            subdirectory = "" if adapter_name == "default" else adapter_name
            with atomic_write_path(Path(save_directory, subdirectory, _LAYERS_FILENAME)) as temporary_path:
                save_file(tensors, temporary_path, metadata={"format": "pt"})

    def load_adapter(self: Any, model_id: str, *args: Any, **kwargs: Any) -> Any:
        result = base.load_adapter(self, model_id, *args, **kwargs)
        download_options, _ = self._split_kwargs(kwargs)
        if (path := _find_layers_file(model_id, download_options)) is not None:
            unexpected_keys = self.load_state_dict(load_file(path), strict=False).unexpected_keys
            if unexpected_keys:
                logger.warning("%s has tensors of style layers that are not attached: %s", path, unexpected_keys)
        return result

    return {"save_pretrained": save_pretrained, "load_adapter": load_adapter}


def _find_layers_file(model_id: str, download_options: dict[str, Any]) -> Path | None:
    """Return the layers' file from an adapter's directory or Hub repository, or None if it has no such file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    if Path(model_id).is_dir():
        path = Path(model_id, download_options.get("subfolder") or "", _LAYERS_FILENAME)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(model_id, _LAYERS_FILENAME, **download_options))
    except EntryNotFoundError:
        logger.info("Adapter %r has no %s, so the style layers are unchanged.", model_id, _LAYERS_FILENAME)
        return None
