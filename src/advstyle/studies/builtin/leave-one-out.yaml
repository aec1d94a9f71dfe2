title: Leave one domain out
about: Each style method, trained on all the domains but one and tested on that one.
published_on: PACS, mean of the four domains
notes:
  - The paper's main text gives only AdvStyle's figure, in Table 3.
  - MixStyle and EFDMix mix at random, with the batch size and length of every other row.
protocol: leave-one-out
settings: {backbone: resnet50}
rows:
  none: {settings: {method: none}}
  padain: {settings: {method: padain}}
  mixstyle: {settings: {method: mixstyle}}
  dsu: {settings: {method: dsu}}
  efdmix: {settings: {method: efdmix}}
  advstyle: {settings: {method: advstyle}, published: {Mean: 87.0}}
