"""AdvStyle and its image augmentation in a plain training loop. The data is random; replace it with yours."""

import timm
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.v2 import Normalize

import advstyle

dataset = TensorDataset(torch.rand(48, 3, 32, 32), torch.randint(7, (48,)))
model = timm.create_model("resnet18", num_classes=7)  # add pretrained=True for a real run

print(advstyle.attach(model, strength=0.5))  # before the optimizer is built
augment = advstyle.StyleAugment()  # for images from 0 to 1
normalize = Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

model.train()
for images, labels in DataLoader(dataset, batch_size=8, shuffle=True):
    logits = model(normalize(augment(images)))
    loss = torch.nn.functional.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

advstyle.detach(model)  # a plain ResNet-18 again, with the trained weights
timm.create_model("resnet18", num_classes=7).load_state_dict(model.state_dict())
