title: "Table 4: where to put AdvStyle"
about: Style layers from the first convolution up to each later position of a ResNet.
published_on: PACS, mean of the four sources
settings: {backbone: resnet50, method: advstyle}
rows:
  none: {settings: {method: none}, published: {Mean: 50.5}}
  conv1: {settings: {sites: [conv1]}, published: {Mean: 56.6}}
  to-pool1: {settings: {sites: [conv1, maxpool]}, published: {Mean: 61.9}}
  to-res1: {settings: {sites: [conv1, maxpool, layer1]}, published: {Mean: 64.4}}
  to-res2: {settings: {sites: [conv1, maxpool, layer1, layer2]}, published: {Mean: 66.3}}
  to-res3: {settings: {sites: [conv1, maxpool, layer1, layer2, layer3]}, published: {Mean: 66.4}}
  to-res4: {settings: {sites: [conv1, maxpool, layer1, layer2, layer3, layer4]}, published: {Mean: 67.1}}
