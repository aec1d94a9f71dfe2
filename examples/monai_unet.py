"""AdvStyle in a 3-D U-Net of MONAI. The data is random; replace it with yours."""

import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

import advstyle

model = UNet(3, in_channels=1, out_channels=2, channels=(8, 16, 32, 64), strides=(2, 2, 2), num_res_units=2)
print(advstyle.attach(model))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
criterion = DiceCELoss(to_onehot_y=True, softmax=True)

for _ in range(5):
    volumes = torch.randn(2, 1, 16, 16, 16)
    masks = torch.randint(2, (2, 1, 16, 16, 16))
    optimizer.zero_grad()
    loss = criterion(model(volumes), masks)
    loss.backward()
    optimizer.step()

advstyle.detach(model)
