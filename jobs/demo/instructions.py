"""Generates ground-truth paths through a synthetic house, and template instructions that describe them."""

from itertools import pairwise, permutations
from typing import Any

import numpy as np

from gsvln.jobs.demo.house import House
from gsvln.shared import geometry
from gsvln.shared.graphs import Graph

TURN_PHRASES = (  # indexed by the number of quarter turns to the right
    ("go straight", "walk straight ahead", "continue forward"),
    ("turn right", "go right", "take a right"),
    ("turn around", "turn back"),
    ("turn left", "go left", "take a left"),
)
REVERIE_VERBS = ("clean", "dust", "look at", "check")

Annotation = dict[str, Any]


def generate_paths(house: House, graph: Graph, repeat_count: int, rng: np.random.Generator) -> list[Annotation]:
    """Generate the shortest path for every ordered pair of rooms.

    Args:
        house: A house whose scan id is "house" and a number, which makes `path_id` unique across scans as in R2R.
        graph: The navigation graph of `house`.
        repeat_count: The number of annotations per pair of rooms.
        rng: Draws the initial headings.

    Returns:
        Annotations in R2R's format, without instructions.
    """
    room_pairs = list(permutations(range(len(house.room_names)), 2))
    first_path_id = int(house.scan.removeprefix("house")) * 1000
    return [
        {
            "scan": house.scan,
            "path_id": first_path_id + index,
            "path": [graph.viewpoints[node] for node in graph.find_shortest_path(start, goal)],
            "heading": round(rng.integers(4) * np.pi / 2 + rng.uniform(0, 0.2), 3),
            "distance": round(float(graph.distances_m[start, goal]), 2),
        }
        for index, (start, goal) in enumerate(room_pairs * repeat_count)
    ]


def make_r2r_annotation(path_annotation: Annotation, house: House, rng: np.random.Generator) -> Annotation:
    """Extend `path_annotation` with three step-by-step instructions through `house`, worded by `rng`."""
    instructions = [_generate_r2r_instruction(path_annotation, house, rng) for _ in range(3)]
    return path_annotation | {"instructions": instructions}


def make_reverie_annotation(path_annotation: Annotation, house: House, rng: np.random.Generator) -> Annotation:
    """Extend `path_annotation` with two instructions and a target object, drawn by `rng` in `house`'s goal room."""
    room_index = house.viewpoints.index(path_annotation["path"][-1])
    object_index = _sample_object(house, room_index, rng)
    instructions = [
        f"Go to the {house.room_names[room_index]} and {verb} the {house.objects[object_index].name}."
        for verb in rng.choice(REVERIE_VERBS, 2)
    ]
    annotation_id = f"{path_annotation['path_id']}_{object_index}"
    return path_annotation | {"id": annotation_id, "objId": object_index, "instructions": instructions}


def _generate_r2r_instruction(path_annotation: Annotation, house: House, rng: np.random.Generator) -> str:
    room_viewpoints = path_annotation["path"][::2]  # Rooms and doorways alternate.
    room_indices = [house.viewpoints.index(viewpoint) for viewpoint in room_viewpoints]
    previous_heading = path_annotation["heading"]
    sentences = []
    for current_room, next_room in pairwise(room_indices):
        offset_m = house.positions_m[next_room] - house.positions_m[current_room]
        heading = float(geometry.compute_heading(offset_m))
        quarter_turns = round((heading - previous_heading) / (np.pi / 2)) % 4
        turn = rng.choice(TURN_PHRASES[quarter_turns])
        transition = _describe_transition(offset_m[2])
        sentences.append(f"{turn.capitalize()} and {transition} into the {house.room_names[next_room]}.")
        previous_heading = heading
    landmark = house.objects[_sample_object(house, room_indices[-1], rng)]
    sentences.append(f"{rng.choice(['Stop', 'Wait'])} near the {landmark.name}. ")
    return " ".join(sentences)


def _describe_transition(height_change_m: float) -> str:
    if height_change_m > 0.1:
        return "climb three steps"
    if height_change_m < -0.1:
        return "descend three steps"
    return "go through the door"


def _sample_object(house: House, room_index: int, rng: np.random.Generator) -> int:
    """Return the index of a random object in room `room_index`."""
    indices = [index for index, house_object in enumerate(house.objects) if house_object.room_index == room_index]
    return int(rng.choice(indices))
