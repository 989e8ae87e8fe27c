"""Replicates one sample viewpoint and its map over real graphs, to obtain a dataset of Matterport3D's size."""

from pathlib import Path

from gsvln.preprocess.cache_plan.tasks import MapBuildSpec, ViewpointTask
from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.sources.layouts import list_raw_colour_names
from gsvln.preprocess.sources.matterport_source import MatterportSource
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import write_json
from gsvln.shared.records import Gaussians, Objects, Tokens
from gsvln.shared.store import Shard, TierData, write_shard
from gsvln.shared.store.directory import get_shard_path


def replicate_dataset(graphs: Path, sample: Path, shard: Path, out: Path) -> None:
    """Give every viewpoint links to a sample's raw images and a copy of its map, which takes 8 GB for 90 scans.

    The shards record the hashes and file stamps that `gsvln maps` would have, so that it finds nothing to build.

    Args:
        graphs: Directory with connectivity/ and annotations/.
        sample: Data directory with one viewpoint as downloaded.
        shard: That viewpoint's shard, built with the default settings.
        out: Output directory for data/ and maps/.
    """
    data = DataDirectory(out / "data")
    maps_directory = out / "maps"
    data.data.mkdir(parents=True)
    for name in ("connectivity", "annotations"):
        (data.data / name).symlink_to(graphs.absolute() / name)
    with Shard(shard) as sample_shard:
        sample_scan = sample_shard.scan
        [sample_viewpoint] = sample_shard.viewpoints
        records = [sample_shard.read_record(tier, sample_viewpoint) for tier in (Gaussians, Tokens, Objects)]
        [sample_note] = sample_shard.read_notes(Tokens.tier)
    files = MatterportSource(DataDirectory(sample.absolute())).list_files(sample_scan)
    sample_hashes = {name: file_hash for name, file_hash in sample_note["inputs"].items() if name in files.entries}
    spec = MapBuildSpec.from_config(MapConfig())
    boxes = BoxAnnotations(data)

    for graph in map(data.graph, data.scan_ids):
        map_notes = []
        object_notes = []
        stamps = {}
        for viewpoint, world_from_camera in zip(graph.viewpoints, graph.world_from_camera, strict=True):
            hashes = {}
            for sample_name, file_hash in sample_hashes.items():
                name = sample_name.replace(sample_viewpoint, viewpoint).replace(sample_scan, graph.scan)
                hashes[name] = file_hash
                stamps[name] = [*files.entries[sample_name].get_stamp(), file_hash]
                _create_link(data.scans / graph.scan / name, files.entries[sample_name].path)
            colour_hashes = {name: hashes[name] for name in list_raw_colour_names(viewpoint)}
            task = ViewpointTask(viewpoint, world_from_camera, files, boxes.read_boxes(graph.scan, viewpoint))
            map_notes.append(sample_note | {"inputs": hashes | task.hash_other_inputs(Tokens.tier)})
            object_notes.append({"inputs": colour_hashes | task.hash_other_inputs(Objects.tier)})
        tiers = []
        for record in records:
            notes = object_notes if isinstance(record, Objects) else map_notes
            tiers.append(TierData(spec.get_tier_settings(record.tier), [record] * len(graph.viewpoints), notes))
        write_shard(get_shard_path(maps_directory, graph.scan), graph.scan, graph.viewpoints, graph.positions_m, *tiers)
        write_json(maps_directory / ".stamps" / f"{graph.scan}.json", stamps, indent=None)


def _create_link(link_path: Path, target_path: str) -> None:
    if not link_path.is_symlink():  # All viewpoints of a scan use the same camera file.
        link_path.parent.mkdir(parents=True, exist_ok=True)
        link_path.symlink_to(target_path)
