"""Oracles that measure the segmenter and the encoder in isolation from the rest of the pipeline."""

import numpy as np
import torch
from jaxtyping import Bool, Float, Int

from benchmarks.objects.metrics import MIN_MASK_IOU
from benchmarks.objects.sample_house import SampleHouse
from gsvln.preprocess.builder import MapBuilder
from gsvln.preprocess.panorama import Panorama
from gsvln.preprocess.query.text_scorer import TextScorer
from gsvln.preprocess.semantics.embedding import embed_panoramas
from gsvln.preprocess.semantics.grouping.groups import describe_groups


def measure_oracles(builder: MapBuilder, scorer: TextScorer, house: SampleHouse) -> dict[str, float]:
    """Measure segmentation with the best of SAM's masks, and classification with ground-truth masks.

    Args:
        builder: Provides the models and settings.
        scorer: The text side of the builder's encoder.
        house: The panoramas and their ground truth.

    Returns:
        Percentages of the visible objects, by table label.
    """
    face_size = builder.config.fit.face_size
    is_segmented = []
    is_classified = []
    for node in range(len(house.graph.viewpoints)):
        panorama = house.read_panorama(node)
        visible_ids = house.read_ground_truth(node).visible_ids
        cameras = panorama.get_cube_cameras(face_size)
        object_ids = house.sample_object_ids(node, cameras)
        pixel_weights = cameras.compute_rays().norm(dim=-1).numpy() ** -3  # proportional to solid angle
        panorama = panorama.to(builder.models.device)

        face_masks = _segment_faces(builder, panorama)
        for object_id in visible_ids:
            is_segmented.append(_compute_best_iou(object_ids == object_id, face_masks, pixel_weights) >= MIN_MASK_IOU)

        features = _embed_ground_truth_masks(builder, panorama, object_ids, visible_ids)
        labels, _ = scorer.classify_features(features, list(house.category_by_label))
        for label, object_id in zip(labels, visible_ids, strict=True):
            is_classified.append(house.category_by_label[label] == house.objects[object_id].category)
    return {
        "Segmented by the best SAM masks": 100 * float(np.mean(is_segmented)),
        "Classified with ground-truth masks": 100 * float(np.mean(is_classified)),
    }


def _segment_faces(builder: MapBuilder, panorama: Panorama) -> list[Bool[np.ndarray, "mask size size"]]:
    """Return SAM's binary masks for the six cube faces."""
    segmenter = builder.models.segmenter
    face_size = builder.config.fit.face_size
    masks = segmenter(panorama.resize_colour(segmenter.image_size))
    binary_masks = masks.to_binary(face_size, face_size).numpy(force=True)
    face_indices = masks.image.numpy(force=True)
    return [binary_masks[face_indices == face] for face in range(6)]


def _embed_ground_truth_masks(
    builder: MapBuilder,
    panorama: Panorama,
    object_ids: Int[np.ndarray, "6 size size"],
    visible_ids: Int[np.ndarray, " object"],
) -> Float[np.ndarray, "object feature_dim"]:
    # Instance 0 collects the pixels of no visible object.
    instance_ids = (np.searchsorted(visible_ids, object_ids) + 1) * np.isin(object_ids, visible_ids)
    cameras = panorama.get_cube_cameras(builder.config.fit.face_size)
    groups = describe_groups(torch.as_tensor(instance_ids, device=builder.models.device), cameras)
    [semantics] = embed_panoramas(builder.models.encoder, [panorama], [groups], builder.config.clip)
    return semantics.features[1:]


def _compute_best_iou(
    object_mask: Bool[np.ndarray, "6 size size"],
    face_masks: list[Bool[np.ndarray, "mask size size"]],
    pixel_weights: Float[np.ndarray, "6 size size"],
) -> float:
    """Compute the IoU of `object_mask` with at most one mask per face, chosen greedily."""
    intersection = 0.0
    union = pixel_weights[object_mask].sum()
    for is_object, masks, weights in zip(object_mask, face_masks, pixel_weights, strict=True):
        if not is_object.any():
            continue
        # The appended zero is the option of choosing no mask.
        inside_weights = np.append(masks[:, is_object] @ weights[is_object], 0)
        outside_weights = np.append(masks[:, ~is_object] @ weights[~is_object], 0)
        best_index = ((intersection + inside_weights) / (union + outside_weights)).argmax()
        intersection += inside_weights[best_index]
        union += outside_weights[best_index]
    return intersection / union
