"""Regenerates a capture's connectivity graph when its inputs change, and preserves the user's edits."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from gsvln.preprocess.cache_plan.plan import ScanPlan
from gsvln.preprocess.sources.base import PanoramaSource
from gsvln.shared.data import DataDirectory, get_generated_graph_directory
from gsvln.shared.errors import UserError, format_truncated_list
from gsvln.shared.files import compute_fingerprint, hash_file, read_json, write_json
from gsvln.shared.graph_io import read_graph, write_graph
from gsvln.shared.graphs import Graph
from gsvln.shared.records import SCENE_GEOMETRY, Gaussians, Tokens
from gsvln.shared.store import Shard

log = logging.getLogger(__name__)

POSE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class GraphRecord:
    """The last graph that was generated. A graph file with another hash has been edited."""

    inputs: str
    sha256: str


def read_graph_inputs(shard_path: Path) -> str | None:
    """Return a fingerprint of the poses, images and depth settings of a shard, or None if it cannot be read."""
    with suppress(OSError, UserError), Shard(shard_path) as shard:
        settings = shard.read_settings(Gaussians.tier)
        depth_settings = [settings.get("no_depth"), settings.get("depth_units_per_m")]
        return compute_fingerprint([shard.read_attribute(Gaussians.tier, "inputs_fingerprint"), depth_settings])
    return None


def update_scan_graph(source: PanoramaSource, plan: ScanPlan, previous_inputs: str | None, rebuild: bool) -> None:
    """Update the generated graph of a scan whose shard is published.

    Args:
        source: Reads the scan's depth.
        plan: The scan's completed plan.
        previous_inputs: The result of `read_graph_inputs` before this job.
        rebuild: Generate the graph even if its inputs are unchanged.
    """
    inputs = read_graph_inputs(plan.shard_path) or ""
    inputs_changed = previous_inputs not in (None, inputs)
    generate = partial(build_graph_from_depth, source, plan)
    write_generated_graph(plan.scan.graph, plan.shard_path.parent, generate, inputs, rebuild, inputs_changed)


def write_generated_graph(
    posed_graph: Graph,
    maps_directory: Path,
    generate: Callable[[], Graph],
    inputs: str = "",
    rebuild: bool = False,
    inputs_changed: bool = False,
) -> None:
    """Generate the graph if its inputs have changed. Only a file that is known to be unedited is overwritten.

    Args:
        posed_graph: The viewpoints and their poses.
        maps_directory: The directory of the shards.
        generate: Returns the graph with its edges.
        inputs: A fingerprint of the other inputs of `generate`.
        rebuild: Generate the graph even if its inputs are unchanged.
        inputs_changed: Whether this job changed `inputs`, which is all that is known of a file without a record.
    """
    graph_directory = get_generated_graph_directory(maps_directory)
    path = DataDirectory(connectivity_dir=graph_directory).get_graph_path(posed_graph.scan)
    record_path = maps_directory / ".stamps" / f"{posed_graph.scan}.graph"
    record = _read_record(record_path)
    inputs = compute_fingerprint([posed_graph.fingerprint, inputs])
    is_current = record is not None and record.inputs == inputs
    if path.exists() and is_current and not rebuild:
        return

    graph = generate()
    generated_path = path.with_name(f"{path.name}.generated")
    write_graph(generated_path, graph)
    new_record = GraphRecord(inputs, hash_file(generated_path))
    is_replaceable = not path.exists() or hash_file(path) in (new_record.sha256, record and record.sha256)
    if not is_replaceable and not is_current:
        is_replaceable = _back_up_if_obsolete(path, graph, record is not None, inputs_changed)
    if is_replaceable:
        generated_path.replace(path)
        _log_graph(path, graph)
    else:
        log.warning(
            "%s differs from the generated graph, and is kept as your edit. To use the current one, %s, delete the "
            "edited file and repeat the command.",
            path,
            generated_path.name,
        )
    write_json(record_path, asdict(new_record))


def _read_record(path: Path) -> GraphRecord | None:
    with suppress(OSError, UserError, TypeError):
        return GraphRecord(**read_json(path))
    return None


def _back_up_if_obsolete(path: Path, graph: Graph, is_edited: bool, inputs_changed: bool) -> bool:
    """Rename a file that is inconsistent with `graph`, and return whether it was renamed.

    A file that `is_edited` stays while it has the right positions, since navigation reads no rotation. One from
    0.4.0 may or may not be edited, so it is replaced whenever it is known to predate its inputs.
    """
    try:
        existing = read_graph(path, graph.scan)
    except UserError as error:  # The user may still be editing it.
        log.warning("%s", error)
        return False
    is_obsolete = set(existing.viewpoints) != set(graph.viewpoints)
    if not is_obsolete:
        nodes = [existing.node(viewpoint) for viewpoint in graph.viewpoints]
        is_changed = np.abs(existing.world_from_camera[nodes] - graph.world_from_camera) > POSE_TOLERANCE
        gains_edges = graph.adjacent.any() and not existing.adjacent.any()
        predates_inputs = is_changed.any() or inputs_changed or gains_edges
        is_obsolete = bool(is_changed[:, :3, 3].any() if is_edited else predates_inputs)
    if is_obsolete:
        backups = (path.with_name(f"{path.name}.{number}") for number in count(1))
        backup = path.rename(next(candidate for candidate in backups if not candidate.exists()))
        log.warning("The poses or the depth have changed. The previous graph, with any edits, is now %s.", backup)
    return is_obsolete


def _log_graph(path: Path, graph: Graph) -> None:
    log.info("Wrote %s, with %d edges. You may edit it.", path, graph.adjacent.sum() // 2)
    is_reachable = np.isfinite(graph.distances_m)
    is_in_largest_component = is_reachable[is_reachable.sum(1).argmax()]
    if disconnected := np.array(graph.viewpoints)[~is_in_largest_component].tolist():
        log.warning(
            "The depth shows no unobstructed path to %s. If there is one, add its edges to that file.",
            format_truncated_list(disconnected),
        )


def build_graph_from_depth(source: PanoramaSource, plan: ScanPlan) -> Graph:
    """Find the edges of the scan in `plan` from the depth images of `source`. A map is too blurred to show a gap."""
    from gsvln.preprocess.connectivity import free_space  # Imports PyTorch, which is slow.

    if plan.spec.config.no_depth:
        return plan.scan.graph

    def load_points(node: int) -> free_space.Points:
        panorama, _ = source.read_rgbd(plan.scan.get_viewpoint(node), skip_corrupt_depth=True)
        return free_space.compute_surface_points(panorama)

    with Shard(plan.shard_path) as shard:
        floors_m = shard.read_array(Tokens.tier, "scene_geometry")[:, SCENE_GEOMETRY.index("floor_m")].astype(float)
    return free_space.build_walkable_graph(plan.scan.graph, load_points, floors_m)
