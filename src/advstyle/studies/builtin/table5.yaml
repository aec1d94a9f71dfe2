title: "Table 5: direction and intensity"
about: Learning only the direction of the perturbation, only its intensity, or both, against DSU.
published_on: PACS, mean of the four sources
notes:
  - >-
    No classification code for the two partial variants was released. Here they perturb half of the calls, always
    adversarially, as the released re-identification layer does. The full method mixes in DSU calls, as released.
settings: {backbone: resnet50}
rows:
  dsu: {settings: {method: dsu}, published: {Mean: 57.3}}
  advstyle-intensity: {settings: {method: advstyle-intensity}, published: {Mean: 61.6}}
  advstyle-direction: {settings: {method: advstyle-direction}, published: {Mean: 64.9}}
  advstyle: {settings: {method: advstyle}, published: {Mean: 67.1}}
