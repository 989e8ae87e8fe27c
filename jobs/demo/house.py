"""Generates a synthetic house: furnished rooms on two levels, built from axis-aligned boxes, and its viewpoints."""

from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

ROOM_SIZE_M = 5.0
CEILING_HEIGHT_M = 3.2
CAMERA_HEIGHT_M = 1.45
WALL_THICKNESS_M = 0.08
DOOR_WIDTH_M = 1.5
LINTEL_HEIGHT_M = 0.5
RAISED_FLOOR_M = 0.54
STAIR_COUNT = 3
STAIR_TREAD_M = 0.32
FURNITURE_OFFSET_M = 0.8  # from the middle of a wall, so that furniture does not block a door
COLUMN_COUNT = 3
ROW_COUNT = 2
WALL_DIRECTIONS = ((1, 0), (0, 1), (-1, 0), (0, -1))  # from the centre of a room
NO_OBJECT = -1

Colour = tuple[float, float, float]


class Part(NamedTuple):
    """A box relative to a wall, in metres: its extent along the wall, away from the wall, and upwards."""

    left: float
    right: float
    back: float
    front: float
    bottom: float
    top: float
    colour: Colour | None = None  # overrides the colour of the object or wall


WOOD = (0.45, 0.28, 0.14)
WHITE = (0.93, 0.93, 0.9)
BLACK = (0.06, 0.06, 0.08)
FURNITURE_COLOURS = {
    "red": (0.75, 0.12, 0.12),
    "blue": (0.14, 0.25, 0.75),
    "green": (0.15, 0.55, 0.2),
    "yellow": (0.9, 0.78, 0.15),
}
FURNITURE_PARTS = {
    "sofa": [
        Part(0, 1.6, 0, 0.8, 0.1, 0.45),
        Part(0, 1.6, 0, 0.22, 0.45, 0.9),
        *[Part(x, x + 0.18, 0, 0.8, 0.45, 0.65) for x in (0, 1.42)],
    ],
    "bed": [
        Part(0, 1.3, 0, 1.6, 0.15, 0.55),
        Part(0, 1.3, 0, 0.08, 0, 1.1, WOOD),
        Part(0.2, 1.1, 0.1, 0.45, 0.55, 0.68, WHITE),
    ],
    "table": [
        Part(0.1, 1.4, 0.2, 1.1, 0.7, 0.77),
        *[Part(x, x + 0.07, y, y + 0.07, 0, 0.7, WOOD) for x in (0.15, 1.28) for y in (0.25, 0.98)],
    ],
    "bookshelf": [
        Part(0.2, 1.3, 0, 0.3, 0, 2.0),
        *[Part(0.28, 1.22, 0.3, 0.32, z, z + 0.3, WOOD) for z in (0.2, 0.65, 1.1, 1.55)],
    ],
    "wardrobe": [Part(0.2, 1.4, 0, 0.6, 0, 2.1), Part(0.79, 0.81, 0.6, 0.61, 0.05, 2.05, BLACK)],
    "picture": [Part(0.3, 1.3, 0, 0.04, 1.2, 2.0, WOOD), Part(0.38, 1.22, 0.04, 0.05, 1.28, 1.92)],
    "fridge": [Part(0.3, 1.05, 0, 0.7, 0, 1.8), Part(0.3, 1.05, 0.7, 0.71, 1.2, 1.23, BLACK)],
    "television": [Part(0.1, 1.5, 0, 0.45, 0, 0.5), Part(0.2, 1.4, 0.15, 0.2, 0.6, 1.3, BLACK)],
}
ROOM_FURNITURE = {
    "living room": ("sofa", "television"),
    "bedroom": ("bed", "wardrobe"),
    "kitchen": ("fridge", "table"),
    "study": ("bookshelf", "table"),
    "dining room": ("table", "picture"),
    "lounge": ("sofa", "picture"),
}


@dataclass(frozen=True)
class HouseObject:
    """A piece of furniture that instructions can refer to."""

    name: str  # such as "red sofa"
    room_index: int


@dataclass
class House:
    """A house and its navigation graph. Viewpoint i is near the centre of room i, and the rest are in doorways."""

    scan: str
    room_names: list[str]
    boxes: list[list[float]] = field(default_factory=list)  # min corner, max corner, RGB, object index or NO_OBJECT
    objects: list[HouseObject] = field(default_factory=list)
    positions_m: list[Float[np.ndarray, "3"]] = field(default_factory=list)
    edges: list[tuple[int, int]] = field(default_factory=list)

    @property
    def viewpoints(self) -> list[str]:
        """The viewpoint ids, 32 characters long as in Matterport3D."""
        return [f"{self.scan}{node:02d}".ljust(32, "0") for node in range(len(self.positions_m))]

    def add_box(
        self, corner_m: tuple[float, ...], opposite_m: tuple[float, ...], colour: Colour, object_index: int = NO_OBJECT
    ) -> None:
        """Add a box of `colour` between the corners `corner_m` and `opposite_m`, as part of object `object_index`."""
        self.boxes.append([*np.minimum(corner_m, opposite_m), *np.maximum(corner_m, opposite_m), *colour, object_index])


def build_house(scan: str, rng: np.random.Generator) -> House:
    """Generate a house with the scan id `scan`, drawing its layout, colours and furniture from `rng`."""
    house = House(scan, rng.permutation(list(ROOM_FURNITURE)).tolist())
    raised_column = rng.choice([0, COLUMN_COUNT - 1])  # The rooms at one end are three stairs higher.
    cells = [(column, row) for row in range(ROW_COUNT) for column in range(COLUMN_COUNT)]
    floor_centres_m = np.array(
        [
            (ROOM_SIZE_M * (column + 0.5), ROOM_SIZE_M * (row + 0.5), RAISED_FLOOR_M * (column == raised_column))
            for column, row in cells
        ]
    )  # (room, 3)
    for floor_centre_m in floor_centres_m:
        house.positions_m.append(floor_centre_m + np.append(rng.uniform(-0.3, 0.3, 2), CAMERA_HEIGHT_M))

    room_pairs = combinations(range(len(cells)), 2)
    doors = [(a, b) for a, b in room_pairs if np.abs(np.subtract(cells[a], cells[b])).sum() == 1]
    del doors[rng.integers(len(doors))]  # A grid graph stays connected without any one edge.
    for room_index, floor_centre_m in enumerate(floor_centres_m):
        neighbours = [b if a == room_index else a for a, b in doors if room_index in (a, b)]
        _add_room(house, floor_centre_m, np.sign(floor_centres_m[neighbours] - floor_centre_m), rng)
        _add_furniture(house, room_index, floor_centre_m, rng)

    for a, b in doors:
        doorway_node = len(house.positions_m)
        house.edges += [(a, doorway_node), (b, doorway_node)]
        midpoint_m = (floor_centres_m[a, :2] + floor_centres_m[b, :2]) / 2
        house.positions_m.append(np.append(midpoint_m, floor_centres_m[[a, b], 2].max() + CAMERA_HEIGHT_M))
    return house


def _add_room(
    house: House,
    floor_centre_m: Float[np.ndarray, "3"],
    door_directions: Float[np.ndarray, "door 3"],
    rng: np.random.Generator,
) -> None:
    """Add a floor, a ceiling and four walls. `door_directions` has the signs of the offsets to the connected rooms."""
    x, y, z = floor_centre_m
    half_m = ROOM_SIZE_M / 2
    wall_colour = tuple(rng.uniform(0.62, 0.9, 3))
    floor_colour = tuple(np.multiply(WOOD, rng.uniform(0.9, 1.7)))
    house.add_box((x - half_m, y - half_m, -0.1), (x + half_m, y + half_m, z), floor_colour)
    house.add_box((x - half_m, y - half_m, CEILING_HEIGHT_M), (x + half_m, y + half_m, CEILING_HEIGHT_M + 0.1), WHITE)
    for wall_direction in np.array(WALL_DIRECTIONS):
        parts = [Part(-half_m, half_m, 0, WALL_THICKNESS_M, 0, CEILING_HEIGHT_M)]
        for door_direction in door_directions:
            if (door_direction[:2] == wall_direction).all():
                parts = _make_doorway_wall(has_stairs=door_direction[2] > 0)
        _add_parts(house, np.array([x, y, 0]), wall_direction, parts, wall_colour)


def _make_doorway_wall(has_stairs: bool) -> list[Part]:
    """Return a wall with a central doorway and, if `has_stairs`, stairs up to the raised floor behind it."""
    half_door_m = DOOR_WIDTH_M / 2
    lintel_bottom_m = CEILING_HEIGHT_M - LINTEL_HEIGHT_M
    parts = [
        Part(-half_door_m, -ROOM_SIZE_M / 2, 0, WALL_THICKNESS_M, 0, CEILING_HEIGHT_M),
        Part(half_door_m, ROOM_SIZE_M / 2, 0, WALL_THICKNESS_M, 0, CEILING_HEIGHT_M),
        Part(-half_door_m, half_door_m, 0, WALL_THICKNESS_M, lintel_bottom_m, CEILING_HEIGHT_M),
    ]
    if has_stairs:
        for stair in range(STAIR_COUNT):
            depth_m = STAIR_TREAD_M * (STAIR_COUNT - stair)
            height_m = RAISED_FLOOR_M * (stair + 1) / STAIR_COUNT
            parts.append(Part(-half_door_m, half_door_m, 0, depth_m, 0, height_m, WHITE))
    return parts


def _add_furniture(
    house: House, room_index: int, floor_centre_m: Float[np.ndarray, "3"], rng: np.random.Generator
) -> None:
    """Add the furniture of a room, with a distinct wall and a distinct colour per object."""
    categories = ROOM_FURNITURE[house.room_names[room_index]]
    wall_directions = rng.permutation(WALL_DIRECTIONS)
    colour_names = rng.permutation(list(FURNITURE_COLOURS))
    for category, colour_name, wall_direction in zip(categories, colour_names, wall_directions, strict=False):
        parts = [
            part._replace(
                left=part.left + FURNITURE_OFFSET_M,
                right=part.right + FURNITURE_OFFSET_M,
                back=part.back + WALL_THICKNESS_M,
                front=part.front + WALL_THICKNESS_M,
            )
            for part in FURNITURE_PARTS[category]
        ]
        _add_parts(house, floor_centre_m, wall_direction, parts, FURNITURE_COLOURS[colour_name], len(house.objects))
        house.objects.append(HouseObject(f"{colour_name} {category}", room_index))


def _add_parts(
    house: House,
    origin_m: Float[np.ndarray, "3"],
    wall_direction: Int[np.ndarray, "2"],
    parts: list[Part],
    default_colour: Colour,
    object_index: int = NO_OBJECT,
) -> None:
    """Add `parts` against the wall in `wall_direction` of the room centred at `origin_m`."""
    tangent = np.array([-wall_direction[1], wall_direction[0]])

    def to_world(along_m: float, away_m: float, height_m: float) -> tuple[float, ...]:
        x, y = origin_m[:2] + tangent * along_m + wall_direction * (ROOM_SIZE_M / 2 - away_m)
        return x, y, origin_m[2] + height_m

    for part in parts:
        corner_m = to_world(part.left, part.back, part.bottom)
        opposite_m = to_world(part.right, part.front, part.top)
        house.add_box(corner_m, opposite_m, part.colour or default_colour, object_index)
