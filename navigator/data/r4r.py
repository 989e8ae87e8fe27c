"""Generation of R4R by concatenating pairs of R2R paths (Jain et al., 2019)."""

from array import array
from collections import defaultdict
from itertools import product

from gsvln.navigator.data.episodes import Episode
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError

MAX_GAP_M = 3.0  # the geodesic distance from the end of the first path to the start of the second


def join_paths(r2r_episodes: list[Episode], data: DataDirectory) -> list[Episode]:
    """Join every ordered pair of a scan's paths whose gap is at most MAX_GAP_M, with all pairs of their instructions.

    Args:
        r2r_episodes: One split of R2R.
        data: The data directory with its graphs.
    """
    episodes_by_path: dict[str, dict[str, list[Episode]]] = defaultdict(lambda: defaultdict(list))
    for episode in r2r_episodes:
        path_id = episode.id.rpartition("_")[0]
        episodes_by_path[episode.scan][path_id].append(episode)
    joined_episodes = []
    path_count = 0
    for scan, scan_paths in episodes_by_path.items():
        graph = data.graph(scan)
        for first_episodes, second_episodes in product(scan_paths.values(), repeat=2):
            first_path = first_episodes[0].path
            second_path = second_episodes[0].path
            if graph.distances_m[first_path[-1], second_path[0]] > MAX_GAP_M:
                continue
            path = (*first_path[:-1], *graph.find_shortest_path(first_path[-1], second_path[0]), *second_path[1:])
            heading = first_episodes[0].heading
            for index, (first, second) in enumerate(product(first_episodes, second_episodes)):
                instruction = _join_instructions(first.instruction, second.instruction)
                joined_episodes.append(Episode(f"{path_count}_{index}", scan, instruction, path, heading))
            path_count += 1
    return joined_episodes


def _join_instructions(first: "str | array[int]", second: "str | array[int]") -> "str | array[int]":
    if isinstance(first, str) and isinstance(second, str):
        return f"{first.rstrip()} {second}"
    if isinstance(first, str) or isinstance(second, str):
        raise UserError("R4R cannot be generated from an R2R file that mixes text with token ids. Use R2R's originals.")
    return first[:-1] + second[1:]  # without the first's [SEP] and the second's [CLS]
