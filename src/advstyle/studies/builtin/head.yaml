title: What keeps DINOv2 steady
about: Fine-tuning at 112 px for 100 steps, then from a random head, then with style layers on the clean images too.
notes:
  - The recipe was developed on PACS, with Photo and Sketch as the sources and their target scores in view.
recipe: default
# The last two repeat the recipe, so that the rows also differ on another backbone.
settings: {objective: views, image_size: 112, steps: 100, zero_head: true, objective_options: {perturb_clean: false}}
sources: [sketch]
rows:
  default: {}
  random-head: {settings: {zero_head: false}}
  random-head+both-halves: {settings: {zero_head: false, objective_options: {perturb_clean: true}}}
