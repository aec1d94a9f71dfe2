title: "Table 2: cross-domain re-identification"
about: Four style methods, random erasing and DropBlock on OSNet, trained on one data set and tested on the others.
published_on: Market-1501 and DukeMTMC-reID, each as the other's source
task: reid
notes:
  - In the published figures, M→D is Market-1501 to Duke and D→M the reverse. Duke was withdrawn, and is never downloaded.
  - AdvStyle is the direction-only form with λ = 10, as released for this task. The paper says λ = 5.
  - Every row uses the camera-balanced batches of AdvStyle's released script. The paper does not say which its rivals used.
  - A released epoch ends when one camera runs out. The 75 full epochs here are about as many steps as its 180 on Market-1501.
rows:
  osnet:
    settings: {method: none}
    published: {M→D mAP: 27.9 ± 0.1, M→D R1: 48.2 ± 0.5, M→D R5: 62.3 ± 0.1, M→D R10: 68.0 ± 0.1,
                D→M mAP: 25.0 ± 0.1, D→M R1: 52.8 ± 0.8, D→M R5: 70.5 ± 0.2, D→M R10: 77.5 ± 0.4}
  osnet+erasing:
    settings: {method: none, augment: reid-erase}
    published: {M→D mAP: 20.5, M→D R1: 36.2, M→D R5: 52.3, M→D R10: 59.3,
                D→M mAP: 22.4, D→M R1: 49.1, D→M R5: 66.1, D→M R10: 73.0}
  osnet+dropblock:
    settings: {method: none, objective: dropblock}
    published: {M→D mAP: 23.1, M→D R1: 41.5, M→D R5: 56.5, M→D R10: 62.5,
                D→M mAP: 21.7, D→M R1: 48.2, D→M R5: 65.4, D→M R10: 71.3}
  osnet+mixstyle:
    settings: {method: mixstyle}
    published: {M→D mAP: 28.0 ± 0.3, M→D R1: 49.5 ± 1.1, M→D R5: 63.6 ± 0.8, M→D R10: 68.8 ± 1.1,
                D→M mAP: 27.5 ± 0.2, D→M R1: 57.4 ± 0.4, D→M R5: 74.1 ± 0.5, D→M R10: 80.1 ± 0.1}
  osnet+efdmix:
    settings: {method: efdmix}
    published: {M→D mAP: 29.9 ± 0.1, M→D R1: 50.8 ± 0.1, M→D R5: 65.0 ± 0.2, M→D R10: 70.3 ± 0.1,
                D→M mAP: 29.3 ± 0.3, D→M R1: 59.5 ± 0.7, D→M R5: 76.5 ± 0.7, D→M R10: 82.5 ± 0.1}
  osnet+dsu:
    settings: {method: dsu}
    published: {M→D mAP: 31.0 ± 0.2, M→D R1: 53.0 ± 0.3, M→D R5: 66.6 ± 0.2, M→D R10: 71.7 ± 0.3,
                D→M mAP: 29.3 ± 0.2, D→M R1: 59.9 ± 0.2, D→M R5: 77.2 ± 0.5, D→M R10: 82.8 ± 0.4}
  osnet+advstyle:
    settings: {method: advstyle-direction}
    published: {M→D mAP: 33.2 ± 0.1, M→D R1: 55.7 ± 0.2, M→D R5: 69.1 ± 0.4, M→D R10: 73.5 ± 0.5,
                D→M mAP: 32.0 ± 0.1, D→M R1: 63.2 ± 0.1, D→M R5: 79.7 ± 0.2, D→M R10: 85.0 ± 0.2}
