title: "Figure 5: the reversal weight λ"
about: Accuracy as λ, the weight of the reversed gradient, goes from 0.1 to 100.
published_on: PACS, mean of the four sources
notes:
  - The paper says that accuracy is stable, and well above the baselines, for λ from 0.5 to 20.
  - It gives that curve only as a plot. The published figures here are the ResNet-50 ones of Table 1.
settings: {backbone: resnet50, method: advstyle}
axis: λ
rows:
  none: {settings: {method: none}, published: {Mean: 50.5}}
  dsu: {settings: {method: dsu}, published: {Mean: 57.3}}
  lambda=0.1: {x: 0.1, settings: {method_options: {reversal: 0.1}}}
  lambda=0.5: {x: 0.5, settings: {method_options: {reversal: 0.5}}}
  lambda=1: {x: 1, settings: {method_options: {reversal: 1}}}
  lambda=2: {x: 2, settings: {method_options: {reversal: 2}}}
  lambda=5: {x: 5, settings: {method_options: {reversal: 5}}, published: {Mean: 67.1}}
  lambda=10: {x: 10, settings: {method_options: {reversal: 10}}}
  lambda=20: {x: 20, settings: {method_options: {reversal: 20}}}
  lambda=100: {x: 100, settings: {method_options: {reversal: 100}}}
