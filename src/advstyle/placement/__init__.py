"""Insert style layers into an arbitrary model, and remove them.

`attachment.attach` runs these steps:

1. Trace one forward pass (`isolation`), which gives a tree of module calls (`calls`).
2. Infer the feature map layouts and the backbone from the tree (`structure`).
3. Select the insertion points on the backbone (`sites`).
4. Make the module at each insertion point pass its output through a style layer (`host`, `subclass`).

During training, `watch` warns if the layers are not optimized, and `frozen_norm` adapts them to frozen batch norms.

A pickle of an attached model refers to names in `attachment`, `host`, `subclass`, `watch` and `frozen_norm` by import
path. Their docstrings say which names must therefore not change.
"""

from advstyle.placement.attachment import Attachment, Site, attach, attached_layers, detach

__all__ = ["Attachment", "Site", "attach", "attached_layers", "detach"]
