"""AdvStyle with PEFT's LoRA. The data is random; replace it with yours."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import ViTConfig, ViTForImageClassification

import advstyle

config = ViTConfig(image_size=32, patch_size=8, hidden_size=48, intermediate_size=96, num_hidden_layers=6, num_labels=7)
lora_config = LoraConfig(r=4, target_modules="all-linear", modules_to_save=["classifier"])
model = get_peft_model(ViTForImageClassification(config), lora_config)

print(advstyle.attach(model))  # after PEFT, which freezes all existing parameters
optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)

model.train()
for _ in range(5):
    optimizer.zero_grad()
    outputs = model(pixel_values=torch.randn(8, 3, 32, 32), labels=torch.randint(7, (8,)))
    outputs.loss.backward()
    optimizer.step()

model.save_pretrained("runs/lora")  # saves the adapter and the style layers
model.load_adapter("runs/lora", "default", is_trainable=True)  # to resume, call this after attach
model = advstyle.detach(model).merge_and_unload()
