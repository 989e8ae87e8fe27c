"""The CPU backend: front-to-back alpha compositing in parallel tiles, with a hand-written backward pass.

An ellipse is a projected Gaussian, stored as six numbers: its centre (x, y), its conic (xx, xy, yy) and its opacity.
Within a tile, the loops visit one ellipse at a time and only the pixels inside it, so the cost is proportional to the
covered area and not to the tile size.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.gaussians.backends.projection import project_gaussians
from gsvln.preprocess.gaussians.backends.simd import LANE_COUNT, add_scaled_row, compute_row_dot
from gsvln.preprocess.gaussians.splats import Splats

TILE_SIZE_PX = 56
_float32: Any = np.float32  # With plain literals, Numba would compute in double precision.
MIN_ALPHA = _float32(1 / 255)
MAX_ALPHA = _float32(0.999)
MIN_TRANSMITTANCE = _float32(1e-4)
ZERO = _float32(0)
EPSILON = _float32(1e-20)
HALF = _float32(0.5)
ONE = _float32(1)
# The Taylor series of exp(x / 8), highest power first.
EXP_COEFFICIENTS = tuple(_float32(1 / (8**power * math.factorial(power))) for power in reversed(range(9)))

Ellipse = tuple[float, float, float, float, float, float]
Images = Float[np.ndarray, "camera height width lane"]

# Numba prefers TBB where it is installed, and TBB hangs at exit unless the main thread started it.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "workqueue", "tbb"]
_jit_parallel = numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy", parallel=True)
_jit_inline = numba.njit(inline="always", fastmath=True, error_model="numpy")


def rasterize_on_cpu(splats: Splats, cameras: Cameras) -> Float[Tensor, "camera height width channel"]:
    """Rasterize `splats` into `cameras`. The channels are the blended colours, depth and alpha, in that order."""
    channel_count = splats.colours.shape[1] + 2
    if channel_count > LANE_COUNT:
        raise ValueError(f"splats.colours must have at most {LANE_COUNT - 2} channels, got {channel_count - 2}")
    projected = project_gaussians(splats, cameras)
    opacities = splats.opacities.index_select(0, projected.gaussian_indices)
    colours = splats.colours.index_select(0, projected.gaussian_indices)
    ellipses = torch.column_stack([projected.centres_px, projected.conics, opacities])  # (pair, 6)
    values = torch.column_stack([colours, projected.depths_m, torch.ones_like(opacities)])  # (pair, channel)
    values = F.pad(values, (0, LANE_COUNT - channel_count))
    image_shape = (len(cameras), cameras.height, cameras.width)
    return _AlphaCompositing.apply(ellipses, values, projected.camera_indices, image_shape)[..., :channel_count]


class _AlphaCompositing(torch.autograd.Function):
    """Σ value × alpha × transmittance at every pixel, for ellipses sorted by increasing depth."""

    @staticmethod
    def forward(
        ctx: Any,
        ellipses: Float[Tensor, "pair 6"],
        values: Float[Tensor, "pair lane"],
        camera_indices: Int[Tensor, " pair"],
        image_shape: tuple[int, int, int],
    ) -> Float[Tensor, "camera height width lane"]:
        ellipse_array = ellipses.detach().contiguous().numpy()
        value_array = values.detach().contiguous().numpy()
        tile_offsets, pair_indices = _assign_tiles(ellipse_array, camera_indices.numpy(), *image_shape)
        ctx.kernel_inputs = (ellipse_array, value_array, tile_offsets, pair_indices)
        images = torch.zeros(*image_shape, LANE_COUNT)
        _rasterize_forward(*ctx.kernel_inputs, images.numpy())
        ctx.save_for_backward(images)
        return images

    @staticmethod
    def backward(
        ctx: Any, *output_gradients: Float[Tensor, "camera height width lane"]
    ) -> tuple[Float[Tensor, "pair 6"], Float[Tensor, "pair lane"], None, None]:
        ellipses, _, _, pair_indices = ctx.kernel_inputs
        images = ctx.saved_tensors[0].detach().numpy()
        image_gradients = output_gradients[0].contiguous().numpy()
        # One row per intersection of an ellipse and a tile: threads write disjoint rows, and sums are deterministic.
        ellipse_rows = torch.zeros(len(pair_indices), 6)
        value_rows = torch.zeros(len(pair_indices), LANE_COUNT)
        _rasterize_backward(*ctx.kernel_inputs, images, image_gradients, ellipse_rows.numpy(), value_rows.numpy())
        indices = torch.from_numpy(pair_indices)
        ellipse_gradients = torch.zeros(len(ellipses), 6).index_add_(0, indices, ellipse_rows)
        value_gradients = torch.zeros(len(ellipses), LANE_COUNT).index_add_(0, indices, value_rows)
        return ellipse_gradients, value_gradients, None, None


@_jit_inline
def _load_ellipse(ellipses: Float[np.ndarray, "pair 6"], i: int) -> Ellipse:
    """Copy row `i` into a tuple, which can stay in registers."""
    return ellipses[i, 0], ellipses[i, 1], ellipses[i, 2], ellipses[i, 3], ellipses[i, 4], ellipses[i, 5]


@_jit_inline
def _compute_cutoff(ellipse: Ellipse) -> float:
    """Return the squared Mahalanobis distance at which alpha falls to `MIN_ALPHA`."""
    return (ONE + ONE) * math.log(max(ellipse[5] / MIN_ALPHA, ONE))


@_jit_inline
def _get_pixel_range(centre: float, squared_radius: float, low: int, high: int) -> tuple[int, int]:
    """Return the half-open range of pixels in [low, high) whose centres lie within the radius of `centre`."""
    radius = math.sqrt(max(squared_radius, ZERO))
    start = min(max(centre - radius - HALF, low), high)
    stop = max(min(centre + radius + HALF, high), low)
    return math.ceil(start), int(stop)


@_jit_inline
def _get_row_range(ellipse: Ellipse, cutoff: float, low: int, high: int) -> tuple[int, int]:
    """Return the rows in [low, high) that `ellipse` covers."""
    _, centre_y, xx, xy, yy, _ = ellipse
    return _get_pixel_range(centre_y, cutoff * xx / max(xx * yy - xy * xy, EPSILON), low, high)


@_jit_inline
def _get_column_range(ellipse: Ellipse, cutoff: float, dy: float, low: int, high: int) -> tuple[int, int]:
    """Return the columns in [low, high) that `ellipse` covers in the row `dy` pixels below its centre."""
    centre_x, _, xx, xy, yy, _ = ellipse
    shift = xy * dy / xx
    return _get_pixel_range(centre_x - shift, (cutoff - yy * dy * dy) / xx + shift * shift, low, high)


@_jit_inline
def _evaluate_gaussian(ellipse: Ellipse, dx: float, dy: float) -> float:
    """Evaluate exp(x) as the eighth power of a series, which is faster and equally accurate within the cutoff."""
    exponent = -HALF * (ellipse[2] * dx * dx + ellipse[4] * dy * dy) - ellipse[3] * dx * dy
    eighth_root = ZERO
    for coefficient in EXP_COEFFICIENTS:
        eighth_root = eighth_root * exponent + coefficient
    return eighth_root**8


@_jit_inline
def _update_transmittance(transmittances: Float[np.ndarray, " tile_pixel"], index: int, alpha: float) -> float:
    """Attenuate a pixel by `alpha`. Return its previous transmittance, or zero once the pixel is saturated."""
    previous = transmittances[index]
    updated = previous * (ONE - alpha)
    transmittances[index] = updated if updated > MIN_TRANSMITTANCE else ZERO
    return previous if updated > MIN_TRANSMITTANCE else ZERO


@_jit_inline
def _get_local_index(y: int, x: int) -> Any:
    """Return a pixel's index within its tile. It is unsigned, so Numba omits the check for negative indices."""
    return np.uint64(y * TILE_SIZE_PX + x)


@_jit_inline
def _get_pixel_index(images: Images, camera: int, y: int, x: int) -> int:
    return (camera * images.shape[1] + y) * images.shape[2] + x


@_jit_inline
def _count_tiles(size_px: int) -> int:
    return -(-size_px // TILE_SIZE_PX)


@_jit_inline
def _get_tile_bounds(tile: int, height: int, width: int) -> tuple[int, int, int, int, int]:
    """Return the camera index of `tile`, and its top, bottom, left and right in pixels."""
    row_count = _count_tiles(height)
    column_count = _count_tiles(width)
    camera = tile // (row_count * column_count)
    top = tile // column_count % row_count * TILE_SIZE_PX
    left = tile % column_count * TILE_SIZE_PX
    return camera, top, min(top + TILE_SIZE_PX, height), left, min(left + TILE_SIZE_PX, width)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _assign_tiles(
    ellipses: Float[np.ndarray, "pair 6"],
    camera_indices: Int[np.ndarray, " pair"],
    camera_count: int,
    height: int,
    width: int,
) -> tuple[Int[np.ndarray, " tile+1"], Int[np.ndarray, " intersection"]]:
    """Bin ellipses by tile, in depth order: tile t has `pair_indices[tile_offsets[t] : tile_offsets[t + 1]]`."""
    row_count = _count_tiles(height)
    column_count = _count_tiles(width)
    intersections = []
    tile_offsets = np.zeros(camera_count * row_count * column_count + 1, dtype=np.int64)
    for pair in range(len(ellipses)):
        ellipse = _load_ellipse(ellipses, pair)
        centre_x, _, xx, xy, yy, _ = ellipse
        cutoff = _compute_cutoff(ellipse)
        top, bottom = _get_row_range(ellipse, cutoff, 0, height)
        left, right = _get_pixel_range(centre_x, cutoff * yy / max(xx * yy - xy * xy, EPSILON), 0, width)
        if cutoff > 0 and top < bottom and left < right:
            for row in range(top // TILE_SIZE_PX, (bottom - 1) // TILE_SIZE_PX + 1):
                for column in range(left // TILE_SIZE_PX, (right - 1) // TILE_SIZE_PX + 1):
                    tile = (camera_indices[pair] * row_count + row) * column_count + column
                    intersections.append((tile, pair))
                    tile_offsets[tile + 1] += 1
    tile_offsets = tile_offsets.cumsum()
    pair_indices = np.empty(len(intersections), dtype=np.int64)
    write_offsets = tile_offsets.copy()
    for tile, pair in intersections:
        pair_indices[write_offsets[tile]] = pair
        write_offsets[tile] += 1
    return tile_offsets, pair_indices


@_jit_parallel
def _rasterize_forward(
    ellipses: Float[np.ndarray, "pair 6"],
    values: Float[np.ndarray, "pair lane"],
    tile_offsets: Int[np.ndarray, " tile+1"],
    pair_indices: Int[np.ndarray, " intersection"],
    images: Images,
) -> None:
    """Composite `values` into the zero-initialized `images`."""
    for tile in numba.prange(len(tile_offsets) - 1):
        camera, top, bottom, left, right = _get_tile_bounds(np.int64(tile), images.shape[1], images.shape[2])
        transmittances = np.ones(TILE_SIZE_PX * TILE_SIZE_PX, dtype=np.float32)
        for pair in pair_indices[tile_offsets[tile] : tile_offsets[tile + 1]]:
            ellipse = _load_ellipse(ellipses, pair)
            cutoff = _compute_cutoff(ellipse)
            start_y, stop_y = _get_row_range(ellipse, cutoff, top, bottom)
            for y in range(start_y, stop_y):
                dy = np.float32(y) + HALF - ellipse[1]
                start_x, stop_x = _get_column_range(ellipse, cutoff, dy, left, right)
                for x in range(start_x, stop_x):
                    dx = np.float32(x) + HALF - ellipse[0]
                    alpha = min(ellipse[5] * _evaluate_gaussian(ellipse, dx, dy), MAX_ALPHA)
                    transmittance = _update_transmittance(transmittances, _get_local_index(y - top, x - left), alpha)
                    add_scaled_row(images, _get_pixel_index(images, camera, y, x), transmittance * alpha, values, pair)


@_jit_parallel
def _rasterize_backward(
    ellipses: Float[np.ndarray, "pair 6"],
    values: Float[np.ndarray, "pair lane"],
    tile_offsets: Int[np.ndarray, " tile+1"],
    pair_indices: Int[np.ndarray, " intersection"],
    images: Images,
    image_gradients: Images,
    ellipse_gradients: Float[np.ndarray, "intersection 6"],
    value_gradients: Float[np.ndarray, "intersection lane"],
) -> None:
    """Fill the zero-initialized `ellipse_gradients` and `value_gradients`.

    This pass also runs front to back: the contribution from behind an ellipse is the final pixel minus the
    contributions so far. `remainders` tracks its dot product with the pixel's gradient.
    """
    for tile in numba.prange(len(tile_offsets) - 1):
        camera, top, bottom, left, right = _get_tile_bounds(np.int64(tile), images.shape[1], images.shape[2])
        transmittances = np.ones(TILE_SIZE_PX * TILE_SIZE_PX, dtype=np.float32)
        remainders = np.zeros(TILE_SIZE_PX * TILE_SIZE_PX, dtype=np.float32)
        for y in range(top, bottom):
            for x in range(left, right):
                pixel = _get_pixel_index(images, camera, y, x)
                remainders[_get_local_index(y - top, x - left)] = compute_row_dot(images, pixel, image_gradients, pixel)
        for intersection in range(tile_offsets[tile], tile_offsets[tile + 1]):
            pair = pair_indices[intersection]
            ellipse = _load_ellipse(ellipses, pair)
            cutoff = _compute_cutoff(ellipse)
            total = sum_x = sum_y = sum_xx = sum_xy = sum_yy = ZERO  # spatial moments of `log_alpha_gradient`
            start_y, stop_y = _get_row_range(ellipse, cutoff, top, bottom)
            for y in range(start_y, stop_y):
                dy = np.float32(y) + HALF - ellipse[1]
                start_x, stop_x = _get_column_range(ellipse, cutoff, dy, left, right)
                for x in range(start_x, stop_x):
                    dx = np.float32(x) + HALF - ellipse[0]
                    alpha = min(ellipse[5] * _evaluate_gaussian(ellipse, dx, dy), MAX_ALPHA)
                    local_index = _get_local_index(y - top, x - left)
                    pixel = _get_pixel_index(images, camera, y, x)
                    transmittance = _update_transmittance(transmittances, local_index, alpha)
                    if not transmittance:
                        continue
                    add_scaled_row(value_gradients, intersection, transmittance * alpha, image_gradients, pixel)
                    contribution = transmittance * alpha * compute_row_dot(image_gradients, pixel, values, pair)
                    remainders[local_index] -= contribution
                    if alpha < MAX_ALPHA:  # A clamped alpha has no gradient.
                        log_alpha_gradient = contribution - remainders[local_index] * alpha / (ONE - alpha)
                        total += log_alpha_gradient
                        sum_x += log_alpha_gradient * dx
                        sum_y += log_alpha_gradient * dy
                        sum_xx += log_alpha_gradient * dx * dx
                        sum_xy += log_alpha_gradient * dx * dy
                        sum_yy += log_alpha_gradient * dy * dy
            ellipse_gradients[intersection, 0] = ellipse[2] * sum_x + ellipse[3] * sum_y
            ellipse_gradients[intersection, 1] = ellipse[3] * sum_x + ellipse[4] * sum_y
            ellipse_gradients[intersection, 2] = -HALF * sum_xx
            ellipse_gradients[intersection, 3] = -sum_xy
            ellipse_gradients[intersection, 4] = -HALF * sum_yy
            ellipse_gradients[intersection, 5] = total / ellipse[5]
