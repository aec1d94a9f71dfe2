title: The default's fine-tuning, one ingredient at a time
about: ResNet-18 at 96 px for 900 steps, with everything, and then without each ingredient.
notes:
  - The recipe was developed on PACS, with Photo and Sketch as the sources and their target scores in view.
recipe: default
settings: {backbone: resnet18, image_size: 96, steps: 900}
rows:
  default: {}
  no-style-layers: {settings: {method: none}}
  no-redrawn-copy: {settings: {objective: plain, method_options: {strength: 0.5}}}
  neither: {settings: {method: none, objective: plain}}
  no-edges: {settings: {objective_options: {edges: false}}}
  no-tone: {settings: {objective_options: {tone: false}}}
  no-fourier: {settings: {objective_options: {fourier: false}}}
  no-convolution: {settings: {objective_options: {convolution: false}}}
  no-jitter: {settings: {objective_options: {jitter: false}}}
  no-clutter: {settings: {objective_options: {clutter: false}}}
  no-class-balance: {settings: {sampler: shuffle}}
  no-smoothing: {settings: {label_smoothing: 0}}
  no-head-start: {settings: {warmup: 0, head_lr_factor: 1}}
  no-extras:
    settings:
      {objective_options: {fourier: false, convolution: false}, label_smoothing: 0, warmup: 0, head_lr_factor: 1}
