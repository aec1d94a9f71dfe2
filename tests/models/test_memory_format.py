import pytest
import torch
from torch import nn

import advstyle
from advstyle import devices
from tests.tiny import TINY


def test_only_mps_avoids_channels_last():
    formats = [devices.get_memory_format(torch.device(name)) for name in ("mps", "cpu", "cuda")]
    assert formats == [torch.contiguous_format, torch.channels_last, torch.channels_last]


@pytest.mark.parametrize("objective", ["plain", "views"])
def test_batch_norm_inputs_follow_device_memory_format(shapes, tmp_path, monkeypatch, objective):
    monkeypatch.setattr(devices, "_CONTIGUOUS_DEVICE_TYPES", ("cpu",))
    is_contiguous = []

    def record_layout(module, inputs):
        if isinstance(module, nn.BatchNorm2d) and module.training:
            is_contiguous.append(inputs[0].is_contiguous())

    with nn.modules.module.register_module_forward_pre_hook(record_layout):
        advstyle.train(shapes, "day", out=tmp_path, objective=objective, **TINY)
    assert set(is_contiguous) == {True}
