"""Metrics on arrays, which need no model: retrieval, segmentation, corruption error and distribution shift."""

from advstyle.metrics.accuracy import compute_class_iou, count_overlap
from advstyle.metrics.retrieval import RetrievalScores, find_nearest, retrieval_scores

__all__ = ["RetrievalScores", "compute_class_iou", "count_overlap", "find_nearest", "retrieval_scores"]
