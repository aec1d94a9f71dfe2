"""Fused tensor operations for the style layers.

A *plane* is one channel of one sample, flattened to N positions. Every operation takes planes as `(B, C, N)`,
either contiguous or channels-last in memory.

- `restyle`: y = x + Δμ + Δσ·x̂ with autograd, for any rule that computes (Δμ, Δσ). Start reading here.
- `noise`: the same operation for DSU and AdvStyle, with the rule fused into a kernel.
- `portable`: the three primitives of both, in plain PyTorch. It is the reference for the kernels.
- `cpu`, `cpu_noise`: numba kernels. `cuda`, `cuda_noise`: Triton kernels.
- `dispatch`: selects the implementation, and falls back to `portable` if a kernel fails to build.
"""

from advstyle.ops.dispatch import can_fuse_noise
from advstyle.ops.noise import NoiseRule, ScaleBound, add_noise, is_dense_view
from advstyle.ops.restyle import compute_plane_statistics, restyle_planes, to_dense_layout

__all__ = [
    "NoiseRule",
    "ScaleBound",
    "add_noise",
    "can_fuse_noise",
    "compute_plane_statistics",
    "is_dense_view",
    "restyle_planes",
    "to_dense_layout",
]
