"""The baseline pipeline: the authors' recipe in plain PyTorch, with Pillow transforms in four loader workers."""

import itertools
import random
import time
from pathlib import Path

import torch
import torchvision
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.plain_layers import ReleasedAdvStyle

WARMUP_STEPS = 4


class RandomTranslate:
    def __init__(self, size: int) -> None:
        self.resize = transforms.Resize((size, size))
        self.enlarge = transforms.Compose([transforms.Resize((size * 9 // 8,) * 2), transforms.RandomCrop(size)])

    def __call__(self, image: Image.Image) -> Image.Image:
        return self.enlarge(image) if random.random() < 0.5 else self.resize(image)


def make_model(classes: int) -> nn.Module:
    model = torchvision.models.resnet18(num_classes=classes)
    widths = {"conv1": 64, "maxpool": 64, "layer1": 64, "layer2": 128, "layer3": 256, "layer4": 512}
    for name, channels in widths.items():
        setattr(model, name, nn.Sequential(getattr(model, name), ReleasedAdvStyle(channels)))
    return model


def measure_throughput(image_directory: Path, device: str, steps: int, image_size: int) -> float:
    """Return the training images per second after warm-up, including data loading from class directories."""
    torch.backends.cudnn.benchmark = True
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    augment = [transforms.RandomHorizontalFlip(), RandomTranslate(image_size), transforms.ToTensor(), normalize]
    data = torchvision.datasets.ImageFolder(image_directory, transforms.Compose(augment))
    on_gpu = device != "cpu"
    loader = DataLoader(
        data, 64, shuffle=True, num_workers=4, drop_last=True, pin_memory=on_gpu, multiprocessing_context="fork"
    )
    model = make_model(len(data.classes)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, weight_decay=5e-4)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, (images, labels) in enumerate(itertools.islice(batches, steps)):
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        if step == WARMUP_STEPS - 1:
            start_time = time.perf_counter()
    return (steps - WARMUP_STEPS) * 64 / (time.perf_counter() - start_time)
