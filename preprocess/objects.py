"""The objects tier: a feature, a direction and a size for each of REVERIE's boxed objects."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from gsvln.preprocess.config import ClipConfig
from gsvln.preprocess.panorama import Panorama
from gsvln.preprocess.semantics.crop_embedding import make_crop_cameras
from gsvln.preprocess.semantics.interfaces import Encoder
from gsvln.shared.boxes import Box, select_largest_boxes
from gsvln.shared.records import Objects


def embed_objects(encoder: Encoder, panorama: Panorama, boxes: Sequence[Box], config: ClipConfig) -> Objects:
    """Embed a square crop around every annotated object of one viewpoint.

    Args:
        encoder: The image encoder.
        panorama: The viewpoint's panorama, on the encoder's device.
        boxes: REVERIE's boxes at the viewpoint. An object may have one in several views.
        config: Supplies the crop size.
    """
    ids, directions, sizes = locate_objects(boxes)
    tan_half_fovs = np.tan(sizes.max(1) / 2)
    cameras = make_crop_cameras(directions, tan_half_fovs, encoder.image_size(config.crop_size), encoder.device)
    features = encoder.embed_images(panorama.sample_colours(cameras))
    return Objects(ids, features.numpy(force=True), directions, sizes).round_to_storage()


def locate_objects(
    boxes: Sequence[Box],
) -> tuple[Int[np.ndarray, " object"], Float[np.ndarray, "object 3"], Float[np.ndarray, "object 2"]]:
    """Return the id, world direction and angular size of each object in `boxes`, from its largest box."""
    indices, directions, sizes = select_largest_boxes(boxes)
    return np.array([boxes[index].object_id for index in indices], dtype=np.int64), directions, sizes
