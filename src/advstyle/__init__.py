"""Domain generalization for vision models, by adversarial style augmentation.

`__init__.pyi` lists the public names. Each is imported on first use, so `import advstyle` does not load PyTorch.
"""

import lazy_loader

from advstyle.console import configure_logging
from advstyle.runtime import disable_telemetry

__version__ = "0.1.0"

configure_logging()
disable_telemetry()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
