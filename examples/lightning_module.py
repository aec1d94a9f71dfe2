"""AdvStyle in a LightningModule. The data is random; replace it with yours."""

import lightning
import torch
import torchvision
from torch.utils.data import DataLoader, TensorDataset

import advstyle


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.resnet18(num_classes=7)
        print(advstyle.attach(self.net))  # in __init__, so that load_from_checkpoint rebuilds the layers

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001, momentum=0.9)


if __name__ == "__main__":
    dataset = TensorDataset(torch.randn(48, 3, 32, 32), torch.randint(7, (48,)))
    model = Classifier()
    trainer = lightning.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(dataset, batch_size=8, shuffle=True))
    advstyle.detach(model)
