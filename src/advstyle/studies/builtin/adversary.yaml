title: The bounded adversary in other people's loops
about: No style layer, the paper's unbounded Σ, and the default of attach, under three optimizers and two run lengths.
recipe: quick
settings: {batch_size: 32, warmup: 0.1}
sources: [photo]
rows:
  cnn-sgd0.001-60-none:
    group: cnn-sgd0.001-60
    settings: {lr: 0.001, steps: 60, method: none}
  cnn-sgd0.001-60-unbounded:
    group: cnn-sgd0.001-60
    settings: {lr: 0.001, steps: 60}
  cnn-sgd0.001-60-bounded:
    group: cnn-sgd0.001-60
    settings: {lr: 0.001, steps: 60, method_options: {strength: 1}}
  cnn-sgd0.001-360-none:
    group: cnn-sgd0.001-360
    settings: {lr: 0.001, steps: 360, method: none}
  cnn-sgd0.001-360-unbounded:
    group: cnn-sgd0.001-360
    settings: {lr: 0.001, steps: 360}
  cnn-sgd0.001-360-bounded:
    group: cnn-sgd0.001-360
    settings: {lr: 0.001, steps: 360, method_options: {strength: 1}}
  cnn-sgd0.05-60-none:
    group: cnn-sgd0.05-60
    settings: {lr: 0.05, steps: 60, method: none}
  cnn-sgd0.05-60-unbounded:
    group: cnn-sgd0.05-60
    settings: {lr: 0.05, steps: 60}
  cnn-sgd0.05-60-bounded:
    group: cnn-sgd0.05-60
    settings: {lr: 0.05, steps: 60, method_options: {strength: 1}}
  cnn-sgd0.05-360-none:
    group: cnn-sgd0.05-360
    settings: {lr: 0.05, steps: 360, method: none}
  cnn-sgd0.05-360-unbounded:
    group: cnn-sgd0.05-360
    settings: {lr: 0.05, steps: 360}
  cnn-sgd0.05-360-bounded:
    group: cnn-sgd0.05-360
    settings: {lr: 0.05, steps: 360, method_options: {strength: 1}}
  cnn-adamw0.001-60-none:
    group: cnn-adamw0.001-60
    settings: {optimizer: adamw, lr: 0.001, steps: 60, method: none}
  cnn-adamw0.001-60-unbounded:
    group: cnn-adamw0.001-60
    settings: {optimizer: adamw, lr: 0.001, steps: 60}
  cnn-adamw0.001-60-bounded:
    group: cnn-adamw0.001-60
    settings: {optimizer: adamw, lr: 0.001, steps: 60, method_options: {strength: 1}}
  cnn-adamw0.001-360-none:
    group: cnn-adamw0.001-360
    settings: {optimizer: adamw, lr: 0.001, steps: 360, method: none}
  cnn-adamw0.001-360-unbounded:
    group: cnn-adamw0.001-360
    settings: {optimizer: adamw, lr: 0.001, steps: 360}
  cnn-adamw0.001-360-bounded:
    group: cnn-adamw0.001-360
    settings: {optimizer: adamw, lr: 0.001, steps: 360, method_options: {strength: 1}}
  vit-sgd0.001-60-none:
    group: vit-sgd0.001-60
    settings: {backbone: deit_tiny_patch16_224, lr: 0.001, steps: 60, method: none}
  vit-sgd0.001-60-unbounded:
    group: vit-sgd0.001-60
    settings: {backbone: deit_tiny_patch16_224, lr: 0.001, steps: 60}
  vit-sgd0.001-60-bounded:
    group: vit-sgd0.001-60
    settings: {backbone: deit_tiny_patch16_224, lr: 0.001, steps: 60, method_options: {strength: 1}}
  vit-sgd0.001-360-none:
    group: vit-sgd0.001-360
    settings: {backbone: deit_tiny_patch16_224, lr: 0.001, steps: 360, method: none}
  vit-sgd0.001-360-unbounded:
    group: vit-sgd0.001-360
    settings: {backbone: deit_tiny_patch16_224, lr: 0.001, steps: 360}
  vit-sgd0.001-360-bounded:
    group: vit-sgd0.001-360
    settings: {backbone: deit_tiny_patch16_224, lr: 0.001, steps: 360, method_options: {strength: 1}}
  vit-sgd0.05-60-none:
    group: vit-sgd0.05-60
    settings: {backbone: deit_tiny_patch16_224, lr: 0.05, steps: 60, method: none}
  vit-sgd0.05-60-unbounded:
    group: vit-sgd0.05-60
    settings: {backbone: deit_tiny_patch16_224, lr: 0.05, steps: 60}
  vit-sgd0.05-60-bounded:
    group: vit-sgd0.05-60
    settings: {backbone: deit_tiny_patch16_224, lr: 0.05, steps: 60, method_options: {strength: 1}}
  vit-sgd0.05-360-none:
    group: vit-sgd0.05-360
    settings: {backbone: deit_tiny_patch16_224, lr: 0.05, steps: 360, method: none}
  vit-sgd0.05-360-unbounded:
    group: vit-sgd0.05-360
    settings: {backbone: deit_tiny_patch16_224, lr: 0.05, steps: 360}
  vit-sgd0.05-360-bounded:
    group: vit-sgd0.05-360
    settings: {backbone: deit_tiny_patch16_224, lr: 0.05, steps: 360, method_options: {strength: 1}}
  vit-adamw0.0001-60-none:
    group: vit-adamw0.0001-60
    settings: {backbone: deit_tiny_patch16_224, optimizer: adamw, lr: 0.0001, steps: 60, method: none}
  vit-adamw0.0001-60-unbounded:
    group: vit-adamw0.0001-60
    settings: {backbone: deit_tiny_patch16_224, optimizer: adamw, lr: 0.0001, steps: 60}
  vit-adamw0.0001-60-bounded:
    group: vit-adamw0.0001-60
    settings: {backbone: deit_tiny_patch16_224, optimizer: adamw, lr: 0.0001, steps: 60, method_options: {strength: 1}}
  vit-adamw0.0001-360-none:
    group: vit-adamw0.0001-360
    settings: {backbone: deit_tiny_patch16_224, optimizer: adamw, lr: 0.0001, steps: 360, method: none}
  vit-adamw0.0001-360-unbounded:
    group: vit-adamw0.0001-360
    settings: {backbone: deit_tiny_patch16_224, optimizer: adamw, lr: 0.0001, steps: 360}
  vit-adamw0.0001-360-bounded:
    group: vit-adamw0.0001-360
    settings: {backbone: deit_tiny_patch16_224, optimizer: adamw, lr: 0.0001, steps: 360, method_options: {strength: 1}}
