"""JiGen: Carlucci et al., "Domain Generalization by Solving Jigsaw Puzzles", CVPR 2019."""

import functools
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advstyle.augment.photometric import to_grayscale
from advstyle.augment.sampling import apply_with_probability
from advstyle.layers.base import validate_range
from advstyle.objectives.base import OBJECTIVES, Batch, Objective, Task

GRID_SIZE = 3
PERMUTATION_COUNT = 30  # in addition to the identity
GRAYSCALE_PROBABILITY = 0.1  # per tile


@functools.cache
def generate_permutations() -> np.ndarray:
    """Return the identity and `PERMUTATION_COUNT` tile permutations, selected greedily by Hamming distance."""
    candidates = np.array(list(itertools.permutations(range(GRID_SIZE**2))), dtype=np.int8)
    selected_indices = [0]
    total_distances = np.zeros(len(candidates))
    for _ in range(PERMUTATION_COUNT):
        total_distances += (candidates != candidates[selected_indices[-1]]).sum(1)
        total_distances[selected_indices] = -np.inf
        selected_indices.append(int(total_distances.argmax()))
    return candidates[selected_indices].astype(np.int64)


def shuffle_tiles(images: Tensor, permutations: Tensor, grayscale_probability: float) -> Tensor:
    """Divide each image into a grid, and permute its tiles.

    Args:
        images: Shape `(B, 3, H, W)`. Rows and columns beyond a multiple of `GRID_SIZE` are unchanged.
        permutations: Tile `permutations[b, k]` of image `b` moves to index `k`.
        grayscale_probability: The probability that a tile is converted to grayscale.

    Returns:
        The shuffled images.
    """
    tile_height = images.shape[2] // GRID_SIZE
    tile_width = images.shape[3] // GRID_SIZE
    shuffled = images.clone()
    grid = shuffled[..., : GRID_SIZE * tile_height, : GRID_SIZE * tile_width]
    grid = grid.unflatten(3, (GRID_SIZE, tile_width)).unflatten(2, (GRID_SIZE, tile_height))
    grid = grid.permute(0, 2, 4, 1, 3, 5)  # a view of `shuffled`: (B, row, column, 3, tile_height, tile_width)
    tiles = grid.flatten(0, 2)
    tiles = apply_with_probability(grayscale_probability, to_grayscale(tiles), tiles)
    offsets = torch.arange(len(images), device=images.device)[:, None] * GRID_SIZE**2
    grid.copy_(tiles[(offsets + permutations).flatten()].reshape(grid.shape))
    return shuffled


@OBJECTIVES.register("jigen")
class JiGen(Objective):
    """The classification loss, plus the loss of a second head that predicts the permutation of the image's tiles.

    Args:
        weight: The weight of the permutation loss.
        whole: The probability that an image is exempt from shuffling.
    """

    needs_classifier = True
    permutations: Tensor

    def __init__(self, model: Any, task: Task, *, weight: float = 0.7, whole: float = 0.9) -> None:
        super().__init__(model, task)
        self.weight = validate_range("weight", weight, 0)
        self.unshuffled_probability = validate_range("whole", whole, 0, 1)
        self.puzzle_head = nn.Linear(model.head_hidden_size, PERMUTATION_COUNT + 1)
        self.register_buffer("permutations", torch.tensor(generate_permutations()), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        model: Any = self.model  # a timm classifier
        batch_size = len(batch.images)
        device = batch.images.device
        puzzle_labels = torch.randint(PERMUTATION_COUNT + 1, (batch_size,), device=device)
        is_shuffled = torch.rand(batch_size, device=device) >= self.unshuffled_probability
        puzzle_labels = puzzle_labels * is_shuffled  # label 0 is the identity
        images = shuffle_tiles(batch.images, self.permutations[puzzle_labels], GRAYSCALE_PROBABILITY)

        features = model.forward_features(self.normalise(images))
        puzzle_logits = self.puzzle_head(model.forward_head(features, pre_logits=True))
        class_loss = self.task.loss(model.forward_head(features), batch.targets)
        return class_loss + self.weight * F.cross_entropy(puzzle_logits, puzzle_labels)
