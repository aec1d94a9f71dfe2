"""AdvStyle in segmentation-models-pytorch, with an EMA. The data is random; replace it with yours."""

import segmentation_models_pytorch as smp
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import advstyle

model = smp.Segformer("mit_b0", encoder_weights=None, classes=3)  # encoder_weights="imagenet" for a real run
print(advstyle.attach(model))
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.0001)

for _ in range(5):
    images = torch.randn(2, 3, 64, 64)
    masks = torch.randint(3, (2, 64, 64))
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(images), masks)
    loss.backward()
    optimizer.step()
    average.update_parameters(model)

model = advstyle.detach(average.module)
