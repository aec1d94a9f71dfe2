"""Small networks of common architectures, and helpers that inspect an attached model."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torchvision.models.resnet import BasicBlock, ResNet

#: Layer options under which every call perturbs with `sigma`, so that it always receives a gradient.
ALWAYS_ADVERSARIAL = {"p": 1, "dsu_share": 0}


def build_resnet():
    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=3)


def build_conv_unit(in_channels, out_channels, kernel=3, stride=1, conv=nn.Conv2d, norm=nn.BatchNorm2d):
    parts = {
        "conv": conv(in_channels, out_channels, kernel, stride, kernel // 2),
        "bn": norm(out_channels),
        "act": nn.ReLU(),
    }
    return nn.Sequential(OrderedDict(parts))


def build_head(channels):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 3)]


def build_plain_network():
    return nn.Sequential(
        *build_conv_unit(3, 4),
        nn.MaxPool2d(2),
        *build_conv_unit(4, 8),
        nn.MaxPool2d(2),
        *build_conv_unit(8, 8),
        *build_head(8),
    )


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.unit1 = build_conv_unit(in_channels, out_channels)
        self.unit2 = build_conv_unit(out_channels, out_channels)
        self.shortcut = nn.Identity() if in_channels == out_channels else build_conv_unit(in_channels, out_channels, 1)

    def forward(self, x):
        return F.relu(self.unit2(self.unit1(x)) + self.shortcut(x))


class TinyOSNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = build_conv_unit(3, 4, 7, 2)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.conv2 = nn.Sequential(ResidualBlock(4, 8), ResidualBlock(8, 8), self._build_transition(8))
        self.conv3 = nn.Sequential(ResidualBlock(8, 12), ResidualBlock(12, 12), self._build_transition(12))
        self.conv4 = nn.Sequential(ResidualBlock(12, 16), ResidualBlock(16, 16))
        self.conv5 = build_conv_unit(16, 16, 1)
        self.head = nn.Sequential(*build_head(16))

    def _build_transition(self, channels):
        return nn.Sequential(build_conv_unit(channels, channels, 1), nn.AvgPool2d(2))

    def forward(self, x):
        return self.head(self.conv5(self.conv4(self.conv3(self.conv2(self.maxpool(self.conv1(x)))))))


class UNet(nn.Module):
    def __init__(self, conv=nn.Conv2d, norm=nn.BatchNorm2d, pool=nn.MaxPool2d):
        super().__init__()

        def build_double_conv(in_channels, out_channels):
            return nn.Sequential(
                *build_conv_unit(in_channels, out_channels, 3, 1, conv, norm),
                *build_conv_unit(out_channels, out_channels, 3, 1, conv, norm),
            )

        self.up = nn.ModuleList([build_double_conv(16 + 8, 8), build_double_conv(8 + 4, 4)])
        self.down = nn.ModuleList([build_double_conv(1, 4), build_double_conv(4, 8)])
        self.pool_scores = pool(2)
        self.middle = build_double_conv(8, 16)
        self.out = conv(4, 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = self.pool_scores(skips[-1])
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.out(x)


class LeNet(nn.Module):
    """Calls one pooling module twice, and has a head that accepts only 32×32 inputs."""

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.pool_scores = nn.MaxPool2d(2)
        self.fc = nn.Linear(400, 3)

    def forward(self, x):
        x = self.pool_scores(F.relu(self.conv2(self.pool_scores(F.relu(self.conv1(x))))))
        return self.fc(x.view(-1, 400))


def get_site_names(sites):
    return [site.name for site in sites]


def capture_structure(model):
    """Return the state that `detach` must restore, and that a failed `attach` must not change."""
    modules = [
        (
            name,
            type(module),
            module.training,
            {key: len(value) if isinstance(value, dict) else None for key, value in vars(module).items()},
        )
        for name, module in model.named_modules()
    ]
    return modules, list(model.state_dict()), [p.requires_grad for p in model.parameters()]


def collect_float_tensors(output):
    return [leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def compute_loss(output):
    """Return a fixed random projection of `output`."""
    generator = torch.Generator().manual_seed(0)
    return sum(
        (tensor * torch.randn(tensor.shape, generator=generator)).sum() for tensor in collect_float_tensors(output)
    )


def find_sites_with_gradient(sites):
    """Return the names of the sites whose `sigma` has a finite, nonzero gradient."""
    grads = {site.name: site.layer.sigma.grad for site in sites}
    return [name for name, grad in grads.items() if grad is not None and grad.isfinite().all() and grad.any()]
