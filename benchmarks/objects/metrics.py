"""Object metrics of a directory of maps, through the public API. All but the counts are percentages."""

from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from benchmarks.objects.sample_house import MIN_VISIBLE_SR, SCAN, SampleHouse
from gsvln.jobs.api import Maps
from gsvln.preprocess.query.confidence import MIN_MATCH_CONFIDENCE
from gsvln.preprocess.query.objects import MergedObject
from gsvln.shared.files import read_json
from gsvln.shared.pooling import compute_pooling_weights
from gsvln.shared.records import Tokens
from tests.helpers.samples import hits_any_box, read_query_panoramas

MIN_MASK_IOU = 0.5
MIN_BOX_IOU = 0.25
HIT_MARGIN_M = 0.1
GAUSSIAN_MARGIN_M = 0.02
IGNORED_CATEGORIES = ("wall", "floor", "ceiling", "", "void", "misc")
NO_BOX = -1
MATCH_COUNT = 5
CALIBRATION_BIN_COUNT = 10

Boxes = Float[np.ndarray, "box 2 3"]  # the low and high corners, in metres


def match_instances(maps: Maps, house: SampleHouse) -> tuple[list[str | None], list[tuple[int, int | None]]]:
    """Compare the instances of `maps` with the pixels of `house`.

    Returns:
        The category that covers most of every instance, or None for a structural surface. For every visible object
        of every viewpoint, its id and the row of the instance that segments it, or None if none does.
    """
    categories = []
    sightings = []
    with maps.shard(SCAN) as shard:
        offsets = shard.read_array(Tokens.tier, "offsets").tolist()
        for node, viewpoint in enumerate(shard.viewpoints):
            ground_truth = house.read_ground_truth(node)
            overlaps = ground_truth.compute_overlaps(shard.gaussians(viewpoint), offsets[node + 1] - offsets[node])
            annotations = [house.objects.get(object_id) for object_id in overlaps.argmax(0)]
            categories += [annotation.category if annotation else None for annotation in annotations]
            for object_id, ious in zip(ground_truth.visible_ids, ground_truth.compute_ious(overlaps), strict=True):
                sightings.append((object_id, offsets[node] + ious.argmax() if ious.max() >= MIN_MASK_IOU else None))
    return categories, sightings


def evaluate_instances(maps: Maps, house: SampleHouse) -> dict[str, float]:
    """Evaluate the segmentation and the features of the instances of `maps`, with no help from other viewpoints."""
    labels = list(house.category_by_label)
    scores = np.column_stack([maps.scores(f"a {label}", SCAN) for label in labels])  # (instance, label)
    categories, sightings = match_instances(maps, house)
    is_classified = [
        row is not None and house.category_by_label[labels[scores[row].argmax()]] == house.objects[object_id].category
        for object_id, row in sightings
    ]
    average_precisions = []
    for label in house.visible_labels:
        ranked_categories = np.array(categories)[(-scores[:, labels.index(label)]).argsort()]
        ranks = 1 + np.flatnonzero(ranked_categories == house.category_by_label[label])
        average_precisions.append((np.arange(1, len(ranks) + 1) / ranks).sum() / max(len(ranks), 1))
    return {
        "Segmented": _to_percentage([row is not None for _, row in sightings]),
        "Segmented and classified": _to_percentage(is_classified),
        "Mean average precision over instances": _to_percentage(average_precisions),
        "Instances per viewpoint": len(categories) / len(house.graph.viewpoints),
    }


def evaluate_queries(maps: Maps, house: SampleHouse, absent_labels: list[str]) -> dict[str, float]:
    """Evaluate the top matches of the visible labels of `house`, and of `absent_labels`, which it lacks."""
    labels = house.visible_labels + absent_labels
    confidences = np.zeros((len(labels), MATCH_COUNT))
    is_hit = np.zeros((len(labels), MATCH_COUNT), bool)
    for index, label in enumerate(labels):
        matches = maps.query(f"a {label}", SCAN, top=MATCH_COUNT)
        confidences[index] = [match.confidence for match in matches]
        if label in house.category_by_label:
            positions_m = np.array([match.position for match in matches])
            is_hit[index] = house.is_near_category(house.category_by_label[label], positions_m, HIT_MARGIN_M)
    is_present = np.arange(len(labels)) < len(house.visible_labels)
    is_good = confidences >= MIN_MATCH_CONFIDENCE
    return {
        "Top-1 hit": _to_percentage(is_hit[is_present, 0]),
        "Present objects with a good match": _to_percentage(is_good[is_present, 0]),
        "Absent objects with a good match": _to_percentage(is_good[~is_present, 0]),
        "Precision of good matches": _to_percentage(is_hit[is_good]),
        "Expected calibration error": 100 * compute_calibration_error(confidences.ravel(), is_hit.ravel()),
    }


def compute_calibration_error(
    confidences: Float[np.ndarray, " match"], is_correct: Bool[np.ndarray, " match"]
) -> float:
    """Compute the mean absolute difference of accuracy and confidence over bins of confidence, weighted by count."""
    bin_indices = (confidences * CALIBRATION_BIN_COUNT).astype(int)
    return float(np.abs(np.bincount(bin_indices, confidences - is_correct)).sum() / len(confidences))


def evaluate_merged_objects(maps: Maps, house: SampleHouse) -> dict[str, float]:
    """Match the listed objects of `maps` to the boxes of `house`. Recall counts those that are visible."""
    merged_objects = maps.objects(SCAN)
    boxes, is_visible = list_house_boxes(house)
    predicted_boxes = _stack_boxes(merged_objects)
    return {
        "Merged objects: precision": 100 * len(match_boxes(boxes, predicted_boxes)) / len(merged_objects),
        "Merged objects: recall": 100 * len(match_boxes(boxes[is_visible], predicted_boxes)) / is_visible.sum(),
        "Merged objects: count": len(merged_objects),
    }


def list_house_boxes(house: SampleHouse) -> tuple[Boxes, Bool[np.ndarray, " box"]]:
    """Return the boxes of all objects of `house`, and which of them are visible."""
    boxes = np.array([[annotation.low_m, annotation.high_m] for annotation in house.objects.values()])
    return boxes, np.isin(list(house.objects), list(house.visible_ids))


def evaluate_room_queries(
    rooms: dict[str, tuple[Maps, int]], samples_directory: Path, absent_labels: list[str]
) -> dict[str, object]:
    """Evaluate text queries in the real rooms.

    Args:
        rooms: A room's single-scan maps and the labelled node, by its name in `read_query_panoramas`.
        samples_directory: The real samples.
        absent_labels: Labels of objects that neither room has.

    Returns:
        The metrics by table label.
    """
    query_panoramas = read_query_panoramas(samples_directory)
    results: dict[str, object] = {}
    is_present_good = []
    is_absent_good = []
    for room, (maps, node) in rooms.items():
        [scan] = maps.scans
        panorama, queries = query_panoramas[room]
        viewpoint, position_m = list(maps.viewpoints(scan).items())[node]
        hit_count = 0
        for text, boxes in queries.items():
            [match] = maps.query(text, scan, viewpoint, top=1)
            hit_count += hits_any_box(panorama, match.position - position_m, boxes)
            is_present_good.append(match.good)
        results[f"{room.capitalize()}: query hits"] = f"{hit_count} of {len(queries)}"
        for label in absent_labels:
            [match] = maps.query(f"a {label}", scan, viewpoint, top=1)
            is_absent_good.append(match.good)
    results["Real rooms: present objects with a good match"] = _to_percentage(is_present_good)
    results["Real rooms: absent objects with a good match"] = _to_percentage(is_absent_good)
    return results


def evaluate_living_room_boxes(maps: Maps, samples_directory: Path) -> dict[str, float]:
    """Evaluate the single viewpoint of `maps` against Matterport3D's annotated boxes in `samples_directory`.

    A box is visible if the Gaussians for which it is the smallest enclosing box subtend `MIN_VISIBLE_SR`.
    """
    [scan] = maps.scans
    annotations = read_json(samples_directory / "vln" / "buildings" / f"{scan}.json")["objects"]
    annotations = [annotation for annotation in annotations if annotation["category"] not in IGNORED_CATEGORIES]
    centres_m = np.array([annotation["centre"] for annotation in annotations])
    sizes_m = np.array([annotation["size"] for annotation in annotations])
    boxes = np.stack([centres_m - sizes_m / 2, centres_m + sizes_m / 2], 1)
    with maps.shard(scan) as shard:
        [viewpoint] = shard.viewpoints
        weighted = compute_pooling_weights(shard.gaussians(viewpoint), shard.semantics(viewpoint))
        means_m = weighted.gaussians.means_m + shard.positions_m[0]
    box_indices = _find_smallest_enclosing_box(boxes, means_m, GAUSSIAN_MARGIN_M)
    solid_angles = np.bincount(box_indices + 1, weighted.weights, len(boxes) + 1)[1:]
    visible_boxes = boxes[solid_angles >= MIN_VISIBLE_SR]
    merged_objects = maps.objects(scan)
    match_count = len(match_boxes(visible_boxes, _stack_boxes(merged_objects)))

    chair_boxes = boxes[[annotation["category"] == "chair" for annotation in annotations]]
    match_positions_m = np.array([match.position for match in maps.query("a chair")])
    chair_indices = _find_smallest_enclosing_box(chair_boxes, match_positions_m, HIT_MARGIN_M)
    return {
        "Living room: recall of annotated boxes": 100 * match_count / len(visible_boxes),
        "Living room: listed objects": len(merged_objects),
        "Living room: distinct chairs in the top five": len(set(chair_indices) - {NO_BOX}),
    }


def _find_smallest_enclosing_box(
    boxes: Boxes, points_m: Float[np.ndarray, "point 3"], margin_m: float
) -> Int[np.ndarray, " point"]:
    """Return for every point the index of the smallest box that contains it within `margin_m`, or `NO_BOX`."""
    box_indices = np.full(len(points_m), NO_BOX)
    for index in (-_compute_volumes(boxes)).argsort():
        low_m, high_m = boxes[index]
        is_inside = ((points_m > low_m - margin_m) & (points_m < high_m + margin_m)).all(1)
        box_indices[is_inside] = index
    return box_indices


def match_boxes(boxes: Boxes, predicted_boxes: Boxes) -> Int[np.ndarray, " match"]:
    """Return the indices of the `predicted_boxes` that a one-to-one assignment matches to `boxes` at `MIN_BOX_IOU`."""
    low_m = np.maximum(boxes[:, None, 0], predicted_boxes[:, 0])  # (box, predicted box, 3)
    high_m = np.minimum(boxes[:, None, 1], predicted_boxes[:, 1])
    intersections = (high_m - low_m).clip(0).prod(-1)
    ious = intersections / (_compute_volumes(boxes)[:, None] + _compute_volumes(predicted_boxes) - intersections)
    gains = np.where(ious >= MIN_BOX_IOU, 1 + ious / len(boxes), 0)  # The IoU only breaks ties.
    rows, columns = linear_sum_assignment(gains, maximize=True)
    return columns[gains[rows, columns] > 0]


def _stack_boxes(merged_objects: list[MergedObject]) -> Boxes:
    return np.array([[merged.low_m, merged.high_m] for merged in merged_objects if merged.low_m]).reshape(-1, 2, 3)


def _compute_volumes(boxes: Boxes) -> Float[np.ndarray, " box"]:
    return (boxes[:, 1] - boxes[:, 0]).prod(1)


def _to_percentage(flags: ArrayLike) -> float:
    return 100 * float(np.asarray(flags).mean())
