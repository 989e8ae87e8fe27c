"""Partitions a panorama into superpixels, each of which initializes one Gaussian.

Superpixels start as grid cells, cut at instance boundaries and depth discontinuities. Those with the highest variance
of colour and depth are then bisected repeatedly, across their direction of greatest variation. So are elongated
superpixels on an instance boundary.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gsvln.preprocess.config import SeedConfig
from gsvln.preprocess.panorama import CubeFaces

CELL_SIZE_PX = 16
DEPTH_EDGE_THRESHOLD = 0.06  # difference in log depth between adjacent pixels that separates two surfaces
DEPTH_WEIGHT = 1.0  # of log depth, relative to colours in [0, 1]
SPLIT_FRACTION = 0.4  # of the superpixels, per round


@dataclass(frozen=True)
class Superpixels:
    """A partition of the pixels that have valid depth."""

    pixel_indices: Int[Tensor, " pixel"]  # into the flattened faces
    assignments: Int[Tensor, " pixel"]  # the superpixel index of every pixel
    count: int

    def sum_values(self, values: Float[Tensor, "channel pixel"]) -> Float[Tensor, "channel superpixel"]:
        """Sum `values` over the pixels of every superpixel."""
        sums = values.new_zeros(len(values), self.count)
        return sums.scatter_add_(1, self.assignments.expand_as(values), values)

    def split_by_mask(self, mask: Bool[Tensor, " pixel"]) -> "Superpixels":
        """Split every superpixel into its pixels outside and inside `mask`, and drop the empty halves."""
        keys = 2 * self.assignments + mask
        is_used = torch.bincount(keys) > 0
        index_by_key = is_used.cumsum(0) - 1
        return Superpixels(self.pixel_indices, index_by_key[keys], int(is_used.sum()))


def compute_superpixels(faces: CubeFaces, labels: Int[Tensor, "6 size size"], config: SeedConfig) -> Superpixels:
    """Partition the pixels with valid depth so that no superpixel spans two instances or a depth discontinuity.

    Args:
        faces: Colour and depth of the cube faces.
        labels: The instance index of every pixel.
        config: Bisection stops at `config.gaussians` superpixels, or when none can be split.
    """
    size = labels.shape[-1]
    pixel_indices = faces.depth_m.flatten().isfinite().nonzero()[:, 0]
    cells = pixel_indices // size // CELL_SIZE_PX * size + pixel_indices % size // CELL_SIZE_PX
    keys, assignments = (cells << 16 | labels.flatten()[pixel_indices]).unique(return_inverse=True)
    superpixels = Superpixels(pixel_indices, assignments, len(keys))
    superpixels = _split_at_depth_edges(superpixels, faces.depth_m.log())

    moments = _compute_pixel_moments(faces, labels, pixel_indices, config.outline_weight)
    while superpixels.count < config.gaussians:
        previous_count = superpixels.count
        split_count = min(config.gaussians - previous_count, int(SPLIT_FRACTION * previous_count) + 1)
        superpixels = _split_highest_error(superpixels, moments, split_count)
        if superpixels.count == previous_count:
            break
    return superpixels


def compute_cell_coordinates(pixel_indices: Int[Tensor, " pixel"], size: int) -> Float[Tensor, "2 pixel"]:
    """Return x and y within the grid cell, for `pixel_indices` into flattened faces of `size` pixels.

    These coordinates are small, so float32 represents their second moments exactly.
    """
    return torch.stack([pixel_indices % size % CELL_SIZE_PX, pixel_indices // size % CELL_SIZE_PX]).float()


def find_outline_pixels(labels: Int[Tensor, "6 size size"]) -> Bool[Tensor, "6 size size"]:
    """Return which pixels have a neighbour with a different value in `labels`."""
    label_values = labels.float()
    return F.max_pool2d(label_values, 3, 1, 1) > -F.max_pool2d(-label_values, 3, 1, 1)


def _compute_pixel_moments(
    faces: CubeFaces, labels: Int[Tensor, "6 size size"], pixel_indices: Int[Tensor, " pixel"], outline_weight: float
) -> Float[Tensor, "moment pixel"]:
    """Stack the per-pixel terms whose sums decide which superpixels to split, and along which line."""
    log_depth = DEPTH_WEIGHT * faces.depth_m.log()[..., None]
    rgbd = torch.cat([faces.colour, log_depth], -1).permute(3, 0, 1, 2)  # (4, 6, size, size)
    gradient_y, gradient_x = (
        gradient.nan_to_num().flatten(1)[:, pixel_indices] for gradient in torch.gradient(rgbd, dim=(2, 3))
    )  # (4, pixel)
    structure_tensor = [
        (gradient_x * gradient_x).sum(0),
        (gradient_x * gradient_y).sum(0),
        (gradient_y * gradient_y).sum(0),
    ]
    x, y = compute_cell_coordinates(pixel_indices, labels.shape[-1])
    position_moments = [torch.ones_like(x), x, y, x * x, x * y, y * y]
    outline = outline_weight * _compute_outline_weights(labels).flatten()[pixel_indices]
    values = rgbd.flatten(1)[:, pixel_indices]  # (4, pixel)
    return torch.stack([*position_moments, outline, *structure_tensor, values.square().sum(0), *values])


def _compute_outline_weights(labels: Int[Tensor, "6 size size"]) -> Float[Tensor, "6 size size"]:
    """Weight the pixels on both sides of an instance boundary by the fraction of the instance that is boundary.

    The weight approaches 1 for a thin instance, such as a chair leg.
    """
    flat_labels = labels.flatten()
    is_outline = find_outline_pixels(labels).float()
    outline_fractions = is_outline.new_zeros(len(flat_labels))  # indexed by instance
    outline_fractions.scatter_reduce_(0, flat_labels, is_outline.flatten(), "mean", include_self=False)
    return is_outline * F.max_pool2d(outline_fractions[labels], 3, 1, 1)


def _split_at_depth_edges(superpixels: Superpixels, log_depth: Float[Tensor, "6 size size"]) -> Superpixels:
    """Threshold superpixels by depth until none contains both pixels of a depth discontinuity."""
    size = log_depth.shape[-1]
    flat_depth = log_depth.flatten()
    differences = [F.pad(log_depth.diff(dim=2), (0, 1)), F.pad(log_depth.diff(dim=1), (0, 0, 0, 1))]
    left, upper = ((difference.abs() > DEPTH_EDGE_THRESHOLD).flatten().nonzero()[:, 0] for difference in differences)
    valid_index = flat_depth.isfinite().cumsum(0) - 1  # of every pixel among those with valid depth
    first = valid_index[torch.cat([left, upper])]  # (edge,)
    second = valid_index[torch.cat([left + 1, upper + size])]
    depth = flat_depth[superpixels.pixel_indices]
    while True:
        is_interior = superpixels.assignments[first] == superpixels.assignments[second]
        if not is_interior.any():
            return superpixels
        first = first[is_interior]
        second = second[is_interior]
        thresholds = depth.new_full((superpixels.count,), torch.inf)
        thresholds.scatter_reduce_(0, superpixels.assignments[first], (depth[first] + depth[second]) / 2, "amin")
        superpixels = superpixels.split_by_mask(depth > thresholds[superpixels.assignments])


def _split_highest_error(
    superpixels: Superpixels, moments: Float[Tensor, "moment pixel"], split_count: int
) -> Superpixels:
    """Bisect the `split_count` superpixels with the highest error, along a line through the centroid."""
    sums = superpixels.sum_values(moments)  # (moment, superpixel)
    area = sums[0]
    x, y, xx, xy, yy, outline, structure_xx, structure_xy, structure_yy, mean_square, *mean_rgbd = sums[1:] / area
    cov_xx = xx - x * x
    cov_xy = xy - x * y
    cov_yy = yy - y * y

    rgbd_variance = mean_square - sum(mean * mean for mean in mean_rgbd)
    # The lower bound ranks uniform superpixels by their area.
    error = (area - 1) * (rgbd_variance + outline * (cov_xx + cov_yy)).clamp(min=1e-5)
    selected_indices = error.topk(min(split_count, superpixels.count)).indices
    is_selected = torch.zeros_like(area).index_fill_(0, selected_indices, 1)

    # The line's normal is the leading eigenvector of [[a, b], [c, d]] = structure tensor × position covariance.
    structure_xx = structure_xx + outline + 1e-5
    structure_yy = structure_yy + outline + 1e-5
    a = structure_xx * cov_xx + structure_xy * cov_xy
    b = structure_xx * cov_xy + structure_xy * cov_yy
    c = structure_xy * cov_xx + structure_yy * cov_xy
    d = structure_xy * cov_xy + structure_yy * cov_yy
    eigenvalue = (a + d) / 2 + ((a - d) ** 2 / 4 + b * c).clamp(min=0).sqrt()
    normal_x = torch.where(a >= d, eigenvalue - d + 1e-12, b)
    normal_y = torch.where(a >= d, c, eigenvalue - a)
    lines = torch.stack([normal_x, normal_y, normal_x * x + normal_y * y]) * is_selected  # (3, superpixel)

    normal_x, normal_y, offset = lines.index_select(1, superpixels.assignments)  # (pixel,)
    pixel_x, pixel_y = moments[1:3]
    return superpixels.split_by_mask(normal_x * pixel_x + normal_y * pixel_y > offset)
