"""Replay of a leaderboard file in MatterSim, to check that our views and edges match MatterSim's."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gsvln.navigator.data.episodes import Episode
from gsvln.shared import geometry
from gsvln.shared.data import DataDirectory
from gsvln.shared.mattersim import create_simulator, initialize_simulator

TOLERANCE = 1e-3  # in metres or radians: MatterSim stores positions in single precision


def replay_in_mattersim(
    entries: Sequence[dict[str, Any]], episodes: Sequence[Episode], data: DataDirectory
) -> list[str]:
    """Replay predictions with MatterSim's turns and moves, and return a description of every mismatch.

    Args:
        entries: The entries of a leaderboard file.
        episodes: The episodes that they predict.
        data: The data directory with the graphs.
    """
    simulator = create_simulator()
    simulator.setRenderingEnabled(False)
    simulator.setDiscretizedViewingAngles(True)
    simulator.setCameraResolution(geometry.VIEW_WIDTH, geometry.VIEW_HEIGHT)
    simulator.setCameraVFOV(2 * np.arctan(geometry.VIEW_TAN_HALF_HEIGHT))
    initialize_simulator(simulator, data)
    episodes_by_id = {episode.id: episode for episode in episodes}
    return [
        f"episode {entry['instr_id']}: {mismatch}"
        for entry in entries
        for mismatch in _find_mismatches(simulator, entry["trajectory"], episodes_by_id[entry["instr_id"]], data)
    ]


def _find_mismatches(
    simulator: Any, trajectory: list[list[Any]], episode: Episode, data: DataDirectory
) -> Iterator[str]:
    graph = data.graph(episode.scan)
    simulator.newEpisode([episode.scan], [trajectory[0][0]], [episode.heading], [0])
    for target, heading, elevation in trajectory[1:]:
        state = _turn_to_view(simulator, int(geometry.find_nearest_view(heading, elevation)))
        source = state.location.viewpointId
        navigable_ids = [location.viewpointId for location in state.navigableLocations]
        if target not in navigable_ids:
            yield f"MatterSim has no edge from {source} to {target} in view {state.viewIndex}"
            return
        location_index = navigable_ids.index(target)
        location = state.navigableLocations[location_index]
        if abs(location.rel_heading) > geometry.VIEW_STEP / 2 + TOLERANCE:
            yield f"view {state.viewIndex} of {source} is not MatterSim's nearest to {target}"
        length_m = graph.distances_m[graph.node(source), graph.node(target)]
        if abs(location.rel_distance - length_m) > TOLERANCE:
            yield (
                f"MatterSim's edge from {source} to {target} is {location.rel_distance:.3f} m long, "
                f"and ours is {length_m:.3f} m"
            )
        simulator.makeAction([location_index], [0], [0])


def _turn_to_view(simulator: Any, view: int) -> Any:
    """Turn the camera until it shows `view`, and return MatterSim's state. One action turns by at most 30°."""
    target_row, target_column = divmod(view, geometry.HEADING_COUNT)
    state = simulator.getState()[0]
    while state.viewIndex != view:
        row, column = divmod(state.viewIndex, geometry.HEADING_COUNT)
        simulator.makeAction([0], [float(target_column - column)], [float(target_row - row)])
        state = simulator.getState()[0]
    return state
