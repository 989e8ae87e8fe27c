"""`gsvln objects`: the objects of a scan, merged across viewpoints."""

from dataclasses import asdict, dataclass

from gsvln.jobs.cli.command import ClipOverride, Command, JsonOutput, LabelFile, PositionalMaps
from gsvln.jobs.formatting import format_objects, print_result
from gsvln.shared.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Objects(Command):
    """List each object of a scan once, with its label, its bounding box and the viewpoints that see it."""

    maps: PositionalMaps
    scan: str | None = None
    """Scan id. Required if the directory has several scans."""
    include_all: bool = False
    """Also list the structural surfaces, and the fragments that other viewpoints do not confirm."""
    label_file: LabelFile = None
    clip: ClipOverride = None
    json: JsonOutput = False

    def run(self) -> None:
        from gsvln.jobs.api import Maps
        from gsvln.preprocess.query.labels import read_labels

        maps = Maps(self.maps, self.clip)
        labels = read_labels(self.label_file) if self.label_file else None
        if not self.scan and len(maps.scans) != 1:
            raise UserError(f"{self.maps} holds {len(maps.scans)} scans. Choose one with --scan.")
        objects = maps.objects(self.scan or maps.scans[0], labels, self.include_all)
        print_result([asdict(scan_object) for scan_object in objects], self.json, format_objects)
