title: Real shifts, beside the simple alternatives
about: The default recipe on drawings, microscopes, field photos and inspection cameras, and what an engineer would try first.
notes:
  - The default was developed on each set's usual source, with those runs' unseen domains in view.
  - Plain fine-tuning is DINOv2-small at 112 px for 100 steps. On PACS, 500 images of each unseen domain are scored.
recipe: default
datasets:
  pacs: {source: photo, settings: {target_limit: 500}}
  wbc: {source: bccd}
  plants: {source: lab}
  solar: {source: mono}
rows:
  default: {}
  no-style-layers: {role: control, settings: {method: none}}
  dinov2-probe:
    settings: {recipe: default, backbone: dinov2-small, objective: probe, method: none, steps: 1,
               objective_options: {view_share: 0}}
  clip-probe:
    settings: {recipe: default, backbone: clip-vit-b32, text_head: false, objective: probe, method: none, steps: 1,
               objective_options: {view_share: 0}}
  clip-zero-shot:
    settings: {recipe: default, backbone: clip-vit-b32, text_head: true, objective: probe, method: none, steps: 1,
               objective_options: {fit: false}}
  plain: {settings: {backbone: dinov2-small, objective: plain, method: none, image_size: 112, steps: 100}}
