"""AdvStyle with the transformers Trainer. The data is random; replace it with yours."""

import torch
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

import advstyle

dataset = [{"pixel_values": torch.randn(3, 32, 32), "labels": index % 7} for index in range(48)]
config = ViTConfig(image_size=32, patch_size=8, hidden_size=48, intermediate_size=96, num_hidden_layers=6, num_labels=7)
model = ViTForImageClassification(config)  # or from_pretrained(...)

print(advstyle.attach(model))
arguments = TrainingArguments("runs/vit", num_train_epochs=1, save_strategy="no", report_to="none")
trainer = Trainer(model, arguments, train_dataset=dataset)
trainer.train()

advstyle.detach(model).save_pretrained("runs/vit")  # loads without advstyle
