title: Every method, under the quick recipe
about: All the style methods and objectives on ResNet-18, at a size that a CPU can finish.
recipe: quick
rows:
  none: {group: plain, settings: {method: none}}
  padain: {group: plain, settings: {method: padain}}
  mixstyle: {group: plain, settings: {method: mixstyle}}
  efdmix: {group: plain, settings: {method: efdmix}}
  dsu: {group: plain, settings: {method: dsu}}
  advstyle: {group: plain, settings: {method: advstyle}}
  advstyle-pure: {group: plain, settings: {method: advstyle-pure}}
  advstyle-direction: {group: plain, settings: {method: advstyle-direction}}
  advstyle-intensity: {group: plain, settings: {method: advstyle-intensity}}
  advstyle-iterative: {group: plain, settings: {method: advstyle, objective: minimax}}
  advstyle-bounded: {group: plain, settings: {method: advstyle, method_options: {strength: 1}}}
  advstyle-float32: {group: plain, settings: {method: advstyle, precision: float32}}
  jigen: {group: jigen, settings: {objective: jigen, method: none}}
  jigen+advstyle: {group: jigen, settings: {objective: jigen, method: advstyle}}
  fact: {group: fact, settings: {objective: fact, method: none}}
  fact+advstyle: {group: fact, settings: {objective: fact, method: advstyle}}
