title: "Figure 4: t-SNE and A-distance"
about: How far apart the trained features of the source and of each unseen domain lie.
notes:
  - The paper says that AdvStyle lowers the A-distance from Art to Sketch.
  - >-
    A comment in its released script records the opposite. From Art to Cartoon, Photo and Sketch it gives
    1.93, 1.85 and 2.0 for the baseline, 1.97, 1.91 and 2.0 for DSU, and 2.0 throughout for AdvStyle.
  - >-
    That script takes source features in training mode, with augmentation and style layers on, and neither shuffles
    nor balances. Here both domains are in eval mode, shuffled, and matched class by class.
settings: {backbone: resnet50}
sources: [art_painting]
features: true
rows:
  none: {settings: {method: none}}
  dsu: {settings: {method: dsu}}
  advstyle: {settings: {method: advstyle}}
