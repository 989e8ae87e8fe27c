"""Creates and initializes a simulator of the optional MatterSim package."""

import importlib
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json, write_json


def create_simulator() -> Any:
    """Return a new `MatterSim.Simulator`, or raise `UserError` if MatterSim is not installed."""
    try:
        return importlib.import_module("MatterSim").Simulator()
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"MatterSim cannot be imported ({error}). Build peteanderson80/Matterport3DSimulator for this Python, "
            "and put its build directory on $PYTHONPATH. The package `mattersim` on PyPI is unrelated."
        ) from error


def initialize_simulator(simulator: Any, data: DataDirectory) -> None:
    """Initialize `simulator` with the graphs and scans of `data`.

    MatterSim needs a scans.txt and fails on a byte-order mark, so it reads temporary copies of the graphs. It reads
    them once per process.
    """
    with tempfile.TemporaryDirectory() as graph_directory:
        for scan in data.scan_ids:
            graph_path = data.get_graph_path(scan)
            write_json(Path(graph_directory, graph_path.name), read_json(graph_path), indent=None)
        Path(graph_directory, "scans.txt").write_text("\n".join(data.scan_ids))
        simulator.setNavGraphPath(graph_directory)
        simulator.setDatasetPath(str(data.scans))
        simulator.initialize()
        with suppress(ValueError):  # The first episode loads the graphs, even if its viewpoint is invalid.
            simulator.newEpisode(data.scan_ids[:1], ["no viewpoint"], [0], [0])
