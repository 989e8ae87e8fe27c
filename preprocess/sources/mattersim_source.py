"""`--source mattersim`: panoramas that MatterSim renders from its prepared files."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.sources import layouts
from gsvln.preprocess.sources.base import PosedViewpoint
from gsvln.preprocess.sources.files import ScanFiles
from gsvln.preprocess.sources.matterport_source import MatterportSource
from gsvln.shared.data import DataDirectory
from gsvln.shared.mattersim import create_simulator
from gsvln.shared.store import Shard

if TYPE_CHECKING:
    from gsvln.preprocess.panorama import Panorama


class MatterSimSource(MatterportSource):
    """Renders six cube faces with MatterSim, which reads only the prepared strips."""

    def __init__(self, data: DataDirectory, config: MapConfig) -> None:
        super().__init__(data, config)
        self._render_thread = ThreadPoolExecutor(1)  # An OpenGL context belongs to one thread.

    def validate_dependencies(self) -> None:
        """Raise `UserError` if MatterSim cannot be imported."""
        create_simulator()

    def list_colour_names(self, files: ScanFiles, viewpoint: str) -> list[str]:
        """Return the prepared colour strip."""
        return [layouts.get_prepared_colour_name(viewpoint)]

    def list_depth_names(self, files: ScanFiles, viewpoint: str) -> list[str]:
        """Return the prepared depth strip."""
        return [layouts.get_prepared_depth_name(viewpoint)]

    def read_colour(self, posed: PosedViewpoint) -> "Panorama":
        """Render the panorama. MatterSim always renders depth with it."""
        return self.read_rgbd(posed)[0]

    def read_rgbd(self, posed: PosedViewpoint, skip_corrupt_depth: bool = False) -> tuple["Panorama", list[str]]:
        """Render the panorama. The single depth strip is never skipped, since a corrupt one crashes MatterSim."""
        from gsvln.preprocess.sources import matterport, simulator

        files = posed.files
        colour_name = layouts.get_prepared_colour_name(posed.viewpoint)
        # Decoding records the files' hashes, and rejects the files that would crash MatterSim.
        matterport.read_skybox(files, [colour_name])
        matterport.read_prepared_range(files, layouts.get_prepared_depth_name(posed.viewpoint))
        rendering = self._render_thread.submit(
            lambda: simulator.render_cube_faces(self._simulator, files.scan, posed.viewpoint)
        )
        try:
            bgr, depth = rendering.result()
        except ValueError as error:
            problem = f"was not found by MatterSim, which reads no zip or nested directory ({error})"
            raise files.make_error(colour_name, problem) from error
        return simulator.convert_rendering(files, colour_name, bgr, depth), []

    def read_stored_colour(self, shard: Shard, viewpoint: str) -> tuple["Panorama", ScanFiles]:
        """Decode the skybox directly, so that showing a photograph does not require MatterSim."""
        return MatterportSource(self.data).read_stored_colour(shard, viewpoint)

    @staticmethod
    def get_error_hint(name: str, is_missing: bool) -> str:
        """Return how to repair any prepared file."""
        return "Generate it with MatterSim's scripts, or use `gsvln maps --source matterport`."

    @cached_property
    def _simulator(self) -> Any:
        """The simulator, which only the render thread may access."""
        from gsvln.preprocess.sources.simulator import create_cube_renderer

        return create_cube_renderer(self.data)
