"""Comparing every pixel on a wall, a floor or a ceiling with the dominant colour of that plane.

Depth cannot separate a picture from its wall, and a segmenter can miss it. Conversely, a mask of a rack includes the
wall that is visible through it.
"""

import numpy as np
from jaxtyping import Bool, Float

from gsvln.preprocess.semantics.grouping.region_stats import convert_sqrt_colours
from gsvln.preprocess.semantics.grouping.surfaces import Surfaces

SAMPLE_STRIDE = 7  # between the pixels from which the dominant colour is estimated
MIN_SAMPLE_COUNT = 10
MIN_COLOUR_TOLERANCE = 0.1
TOLERANCE_PER_DEVIATION = 3.0  # of the median colour distance on the plane, which texture and shading increase
BRIGHTNESS_WEIGHT = 0.7


def compute_plane_colour_deviations(
    surfaces: Surfaces, is_background: Bool[np.ndarray, "6 size size"]
) -> Float[np.ndarray, "6 size size"]:
    """Return the distance of every pixel's colour from that of its plane, in units of the plane's tolerance.

    Args:
        surfaces: The colours and planes of a panorama, on the CPU.
        is_background: The pixels outside all objects, from which the dominant colour of a plane is estimated.

    Returns:
        The deviations, which are NaN off the planes and on a plane with too few background pixels.
    """
    plane_ids = surfaces.plane_ids.numpy()
    colours = convert_sqrt_colours(surfaces.colours.sqrt().numpy())  # (6, size, size, 4)
    colours[..., 0] *= BRIGHTNESS_WEIGHT
    sample_plane_ids = (plane_ids * is_background).ravel()[::SAMPLE_STRIDE]
    sample_colours = colours.reshape(-1, 4)[::SAMPLE_STRIDE]

    plane_count = len(surfaces.planes)
    plane_colours = np.full((plane_count, 4), np.nan, np.float32)
    tolerances = np.ones(plane_count, np.float32)
    for plane_id in range(1, plane_count):
        samples = sample_colours[sample_plane_ids == plane_id]
        if len(samples) >= MIN_SAMPLE_COUNT:
            plane_colours[plane_id] = np.median(samples, 0)
            median_distance = np.median(np.linalg.norm(samples - plane_colours[plane_id], axis=1))
            tolerances[plane_id] = max(TOLERANCE_PER_DEVIATION * median_distance, MIN_COLOUR_TOLERANCE)
    return np.linalg.norm(colours - plane_colours[plane_ids], axis=-1) / tolerances[plane_ids]
