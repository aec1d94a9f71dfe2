title: "Table 3: the two forms of adversarial style augmentation"
about: Gradient reversal against iterative minimax steps, under both protocols.
published_on: PACS, mean of the four domains
notes:
  - The table names no backbone. Its 67.1 is the ResNet-50 figure of Table 1.
  - The iterative form takes three steps on Σ for each step of the network, as the released trainer does.
settings: {backbone: resnet50, method: advstyle}
rows:
  reversal: {published: {Mean: 67.1}}
  iterative: {settings: {objective: minimax}, published: {Mean: 68.1}}
  reversal-leave-one-out: {protocol: leave-one-out, published: {Mean: 87.0}}
  iterative-leave-one-out: {protocol: leave-one-out, settings: {objective: minimax}, published: {Mean: 87.0}}
