"""The bounding boxes of merged objects, from surface points that include outliers."""

import numpy as np
from jaxtyping import Bool, Float, Int

from gsvln.preprocess.query.surface_points import Points
from gsvln.shared.records.weighted import compute_sorted_quantiles

# The fractions of an object's weight that lie beyond any one face of its core box and of its final box.
CORE_QUANTILE = 0.1
BOX_QUANTILE = 0.005
# An inlier is within one side of the core box from it. A shorter side than this allows proportionally less.
THIN_SIDE_M = 0.2
MIN_TOLERANCE_M = 0.02
MIN_BOX_SIDE_M = 0.06  # The box of a flat object is as thick as the depth uncertainty.

Corners = Float[np.ndarray, "object 3"]


def compute_object_boxes(
    points_m: Points,
    weights: Float[np.ndarray, " point"],
    is_confirmed: Bool[np.ndarray, " point"],
    object_ids: Int[np.ndarray, " point"],
    object_count: int,
) -> tuple[Corners, Corners]:
    """Return the minimum and maximum corners of every object's axis-aligned box, or NaN for one without points.

    Mask edges bleed onto the background, so points far from an object's core are rejected as outliers.

    Args:
        points_m: The surface points of all objects.
        weights: The weight of every point.
        is_confirmed: The points that are never outliers, such as the top of a cabinet that is seen from its front.
        object_ids: The object of every point.
        object_count: The number of objects.
    """
    # Sort by object, then by coordinate. A combined key is much faster than `lexsort`.
    span_m = 2 * float(np.abs(points_m).max(initial=0)) + 1
    orders = [(object_ids * span_m + values).argsort() for values in points_m.T]

    def compute_corners(point_weights: Float[np.ndarray, " point"], tail_fraction: float) -> list[Corners]:
        totals = np.bincount(object_ids, point_weights, object_count)
        axes = [(values[order], point_weights[order]) for values, order in zip(points_m.T, orders, strict=True)]
        return [
            np.column_stack([compute_sorted_quantiles(*axis, totals, quantile) for axis in axes])
            for quantile in (tail_fraction, 1 - tail_fraction)
        ]

    core_low_m, core_high_m = compute_corners(weights, CORE_QUANTILE)
    core_sides_m = core_high_m - core_low_m
    tolerances_m = core_sides_m * (core_sides_m / THIN_SIDE_M).clip(max=1) + MIN_TOLERANCE_M
    tolerances_m[:, 2] += core_sides_m[:, :2].min(1)  # The core of a table is its top, without the legs.
    is_above_low = points_m >= (core_low_m - tolerances_m)[object_ids]
    is_below_high = points_m <= (core_high_m + tolerances_m)[object_ids]
    low_m, high_m = compute_corners(weights * ((is_above_low & is_below_high).all(1) | is_confirmed), BOX_QUANTILE)
    padding_m = (MIN_BOX_SIDE_M - (high_m - low_m)).clip(0) / 2
    return low_m - padding_m, high_m + padding_m
