"""A run's settings: a pydantic model and named recipes for each task. This package does not import PyTorch."""

from advstyle.settings.base import Settings
from advstyle.settings.classification import ClassificationSettings
from advstyle.settings.reid import ReidSettings
from advstyle.settings.resolve import resolve_settings
from advstyle.settings.segmentation import SegmentationSettings

__all__ = ["ClassificationSettings", "ReidSettings", "SegmentationSettings", "Settings", "resolve_settings"]
