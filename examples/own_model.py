"""Compare methods on a custom model and custom datasets. The data is random; replace it with yours."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import advstyle


def build_model(class_count):  # load your pretrained weights here
    def build_stage(in_channels, out_channels):
        return [
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]

    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, class_count)]
    return nn.Sequential(*build_stage(3, 8), *build_stage(8, 16), *head)


def make_dataset():  # pixel values from 0 to 1, not normalized
    return TensorDataset(torch.rand(24, 3, 32, 32), torch.arange(24) % 2)


domains = {"north": make_dataset(), "south": make_dataset()}
quick_options = {"image_size": 32, "batch_size": 8, "steps": 2, "seeds": 1}  # omit these for a real run
print(advstyle.compare(domains, model=build_model, sources="north", out="runs/own", **quick_options))
print(advstyle.evaluate("runs/own/advstyle/north/seed0", {"east": make_dataset()}, model=build_model))
