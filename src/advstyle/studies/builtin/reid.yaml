title: The default for re-identification
about: The default recipe with and without style layers, on DINOv2 and on two ResNets.
task: reid
recipe: default
notes:
  - The recipe was developed from Market-1501, on the 316 people of VIPeR who are not tested.
rows:
  default: {group: default, settings: {}}
  advstyle: {group: default, settings: {method: advstyle}}
  camera: {group: resnet18, settings: {backbone: resnet18, augment: reid-camera}}
  resnet18: {group: resnet18, role: baseline, settings: {backbone: resnet18}}
  resnet18+advstyle: {group: resnet18, settings: {backbone: resnet18, method: advstyle}}
  resnet50: {group: resnet50, settings: {backbone: resnet50}}
  resnet50+advstyle: {group: resnet50, settings: {backbone: resnet50, method: advstyle}}
