title: The default's fine-tuning at full size
about: Three backbones at 224 px, with and without the style layers.
notes:
  - The recipe was developed on PACS, on ResNet-18 at 96 px and DINOv2 at 112 px, with Photo and Sketch as the sources.
recipe: default
settings: {objective: views}
rows:
  resnet18-no-style: {group: resnet18, settings: {backbone: resnet18, method: none}}
  resnet18: {group: resnet18, settings: {backbone: resnet18}}
  resnet50-no-style: {group: resnet50, settings: {backbone: resnet50, method: none}}
  resnet50: {group: resnet50, settings: {backbone: resnet50}}
  dinov2-small-no-style: {group: dinov2-small, settings: {backbone: dinov2-small, method: none}}
  dinov2-small: {group: dinov2-small, settings: {backbone: dinov2-small}}
  resnet50-leave-one-out: {protocol: leave-one-out, settings: {backbone: resnet50}}
