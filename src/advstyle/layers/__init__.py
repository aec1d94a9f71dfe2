"""The style layers. Each method has one module with its citation and equations; `base` has the shared forward pass."""

from advstyle.layers.advstyle import AdvStyle, ascend
from advstyle.layers.base import StatisticsLayer, StyleLayer, set_mask
from advstyle.layers.dsu import DSU
from advstyle.layers.efdmix import EFDMix
from advstyle.layers.methods import METHODS, create_layer, get_method_class
from advstyle.layers.mixstyle import MixStyle, set_domains
from advstyle.layers.padain import PAdaIN

__all__ = [
    "DSU",
    "METHODS",
    "AdvStyle",
    "EFDMix",
    "MixStyle",
    "PAdaIN",
    "StatisticsLayer",
    "StyleLayer",
    "ascend",
    "create_layer",
    "get_method_class",
    "set_domains",
    "set_mask",
]
