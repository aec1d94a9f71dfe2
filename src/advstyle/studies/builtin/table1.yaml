title: "Table 1: single-source generalisation"
about: Five style methods on three backbones, and two of them added to JiGen and FACT.
published_on: PACS, each of the four domains as the source
notes:
  - The paper gives no settings for pAdaIN, JiGen or FACT. These follow their authors' own code.
  - The paper names no backbone for JiGen or FACT. They use those of their released recipes, ResNet-18 and ResNet-50.
  - Every row reports its last epoch. FACT's own code keeps the epoch that is best on source validation.
  - AdvStyle uses λ = 5, as the paper says. Its released ResNet scripts use 10.
rows:
  resnet18:
    group: resnet18
    settings: {backbone: resnet18, method: none}
    published: {art_painting: 58.6 ± 2.4, cartoon: 66.4 ± 0.7, photo: 34.0 ± 1.8, sketch: 27.5 ± 4.3,
                Mean: 46.6, Std.: 18.8}
  resnet18+padain:
    group: resnet18
    settings: {backbone: resnet18, method: padain}
    published: {art_painting: 61.5 ± 2.1, cartoon: 71.2 ± 0.8, photo: 41.1 ± 1.9, sketch: 33.1 ± 3.5,
                Mean: 51.7, Std.: 17.7}
  resnet18+mixstyle:
    group: resnet18
    settings: {backbone: resnet18, method: mixstyle}
    published: {art_painting: 61.9 ± 2.2, cartoon: 71.5 ± 0.8, photo: 41.2 ± 1.8, sketch: 32.2 ± 4.1,
                Mean: 51.7, Std.: 18.1}
  resnet18+dsu:
    group: resnet18
    settings: {backbone: resnet18, method: dsu}
    published: {art_painting: 63.8 ± 2.0, cartoon: 73.6 ± 0.5, photo: 39.1 ± 0.8, sketch: 38.2 ± 1.2,
                Mean: 53.7, Std.: 17.8}
  resnet18+efdmix:
    group: resnet18
    settings: {backbone: resnet18, method: efdmix}
    published: {art_painting: 63.2 ± 2.3, cartoon: 73.9 ± 0.7, photo: 42.5 ± 1.8, sketch: 38.1 ± 3.7,
                Mean: 54.4, Std.: 17.0}
  resnet18+advstyle:
    group: resnet18
    settings: {backbone: resnet18, method: advstyle}
    published: {art_painting: 67.8 ± 0.6, cartoon: 74.5 ± 0.4, photo: 45.5 ± 1.9, sketch: 47.2 ± 1.6,
                Mean: 58.7, Std.: 14.6}
  resnet50:
    group: resnet50
    settings: {backbone: resnet50, method: none}
    published: {art_painting: 63.5 ± 1.3, cartoon: 69.2 ± 1.6, photo: 38.0 ± 0.9, sketch: 31.4 ± 1.5,
                Mean: 50.5, Std.: 18.3}
  resnet50+padain:
    group: resnet50
    settings: {backbone: resnet50, method: padain}
    published: {art_painting: 67.2 ± 1.7, cartoon: 74.9 ± 1.4, photo: 43.3 ± 0.7, sketch: 36.5 ± 1.7,
                Mean: 55.5, Std.: 18.5}
  resnet50+mixstyle:
    group: resnet50
    settings: {backbone: resnet50, method: mixstyle}
    published: {art_painting: 67.5 ± 1.5, cartoon: 75.2 ± 1.3, photo: 42.8 ± 0.8, sketch: 36.4 ± 1.2,
                Mean: 55.5, Std.: 18.8}
  resnet50+dsu:
    group: resnet50
    settings: {backbone: resnet50, method: dsu}
    published: {art_painting: 71.4 ± 0.2, cartoon: 76.9 ± 1.3, photo: 42.8 ± 0.3, sketch: 38.2 ± 1.1,
                Mean: 57.3, Std.: 19.6}
  resnet50+efdmix:
    group: resnet50
    settings: {backbone: resnet50, method: efdmix}
    published: {art_painting: 75.3 ± 0.9, cartoon: 77.4 ± 0.8, photo: 48.0 ± 0.9, sketch: 44.2 ± 2.4,
                Mean: 61.2, Std.: 17.6}
  resnet50+advstyle:
    group: resnet50
    settings: {backbone: resnet50, method: advstyle}
    published: {art_painting: 77.3 ± 0.4, cartoon: 78.8 ± 0.7, photo: 50.3 ± 1.5, sketch: 61.8 ± 1.2,
                Mean: 67.1, Std.: 13.6}
  vgg16:
    group: vgg16
    settings: {backbone: vgg16, method: none}
    published: {art_painting: 56.2 ± 0.5, cartoon: 62.7 ± 2.2, photo: 35.3 ± 0.7, sketch: 47.5 ± 1.7,
                Mean: 50.4, Std.: 11.9}
  vgg16+padain:
    group: vgg16
    settings: {backbone: vgg16, method: padain}
    published: {art_painting: 57.1 ± 1.1, cartoon: 63.7 ± 1.9, photo: 36.7 ± 0.8, sketch: 48.7 ± 1.6,
                Mean: 51.6, Std.: 11.7}
  vgg16+mixstyle:
    group: vgg16
    settings: {backbone: vgg16, method: mixstyle}
    published: {art_painting: 57.3 ± 0.9, cartoon: 64.1 ± 1.6, photo: 37.0 ± 0.6, sketch: 48.6 ± 1.8,
                Mean: 51.8, Std.: 11.7}
  vgg16+dsu:
    group: vgg16
    settings: {backbone: vgg16, method: dsu}
    published: {art_painting: 58.3 ± 1.0, cartoon: 65.8 ± 1.3, photo: 38.0 ± 0.4, sketch: 49.7 ± 2.8,
                Mean: 53.0, Std.: 11.9}
  vgg16+efdmix:
    group: vgg16
    settings: {backbone: vgg16, method: efdmix}
    published: {art_painting: 58.9 ± 1.1, cartoon: 66.2 ± 0.9, photo: 38.6 ± 0.5, sketch: 50.6 ± 2.3,
                Mean: 53.6, Std.: 11.8}
  vgg16+advstyle:
    group: vgg16
    settings: {backbone: vgg16, method: advstyle}
    published: {art_painting: 61.9 ± 1.0, cartoon: 67.3 ± 0.6, photo: 40.8 ± 0.6, sketch: 52.9 ± 2.5,
                Mean: 55.7, Std.: 11.6}
  jigen:
    group: jigen
    settings: {backbone: resnet18, objective: jigen, method: none}
    published: {art_painting: 59.7 ± 1.7, cartoon: 67.8 ± 0.5, photo: 38.7 ± 1.7, sketch: 29.0 ± 3.2,
                Mean: 48.8, Std.: 18.0}
  jigen+dsu:
    group: jigen
    settings: {backbone: resnet18, objective: jigen, method: dsu}
    published: {art_painting: 62.6 ± 1.5, cartoon: 72.8 ± 0.6, photo: 42.0 ± 1.4, sketch: 38.3 ± 2.6,
                Mean: 53.9, Std.: 16.5}
  jigen+advstyle:
    group: jigen
    settings: {backbone: resnet18, objective: jigen, method: advstyle}
    published: {art_painting: 68.2 ± 0.9, cartoon: 76.1 ± 0.5, photo: 48.4 ± 1.5, sketch: 50.8 ± 1.3,
                Mean: 60.9, Std.: 13.4}
  fact:
    group: fact
    settings: {backbone: resnet50, objective: fact, method: none}
    published: {art_painting: 69.7 ± 1.2, cartoon: 75.2 ± 0.4, photo: 42.7 ± 1.3, sketch: 48.9 ± 2.1,
                Mean: 59.1, Std.: 15.8}
  fact+dsu:
    group: fact
    settings: {backbone: resnet50, objective: fact, method: dsu}
    published: {art_painting: 72.7 ± 1.1, cartoon: 78.3 ± 0.3, photo: 52.9 ± 1.5, sketch: 62.1 ± 1.9,
                Mean: 66.5, Std.: 11.3}
  fact+advstyle:
    group: fact
    settings: {backbone: resnet50, objective: fact, method: advstyle}
    published: {art_painting: 74.9 ± 0.7, cartoon: 79.1 ± 0.4, photo: 57.3 ± 1.4, sketch: 67.4 ± 1.2,
                Mean: 69.7, Std.: 9.6}
