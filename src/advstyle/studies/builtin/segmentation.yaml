title: Segmentation, beside the simple alternatives
about: The default recipe with and without each ingredient, a linear probe on frozen DINOv2, and a plain U-Net.
task: segmentation
recipe: default
notes:
  - Every row has the default's crops, tiles and loss. The probe and the U-Net get no change of style.
  - The U-Net has an ImageNet ResNet-18 as its encoder, and trains for about as long as the default.
rows:
  default: {}
  advstyle: {settings: {method: advstyle}}
  no-image-styles: {settings: {augment: flip}}
  dinov2-probe: {role: baseline, settings: {decoder: linear, frozen_blocks: 12, augment: flip}}
  unet: {settings: {backbone: resnet18, augment: flip, steps: 400}}
