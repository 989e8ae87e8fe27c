"""File names in Matterport3D's raw download and in the layout prepared for MatterSim."""

from gsvln.preprocess.sources.files import ScanFiles

COLOUR_TYPE = "matterport_skybox_images"
DEPTH_TYPE = "undistorted_depth_images"
CALIBRATION_TYPE = "undistorted_camera_parameters"
DOWNLOAD_TYPES = (COLOUR_TYPE, DEPTH_TYPE, CALIBRATION_TYPE)


def list_raw_colour_names(viewpoint: str) -> list[str]:
    """Return the names of the six skybox faces of `viewpoint`."""
    return [f"{COLOUR_TYPE}/{viewpoint}_skybox{face}_sami.jpg" for face in range(6)]


def list_raw_depth_names(viewpoint: str) -> list[str]:
    """Return the names of the 18 depth frames of `viewpoint`: three rings of six yaw angles."""
    return [f"{DEPTH_TYPE}/{viewpoint}_d{ring}_{yaw}.png" for ring in range(3) for yaw in range(6)]


def get_conf_name(scan: str) -> str:
    """Return the name of the calibration file of `scan`."""
    return f"{CALIBRATION_TYPE}/{scan}.conf"


def get_prepared_colour_name(viewpoint: str) -> str:
    """Return the name of the strip of six colour faces of `viewpoint`."""
    return f"{COLOUR_TYPE}/{viewpoint}_skybox_small.jpg"


def get_prepared_depth_name(viewpoint: str) -> str:
    """Return the name of the strip of six range faces of `viewpoint`."""
    return f"{COLOUR_TYPE}/{viewpoint}_skybox_depth_small.png"


def is_prepared(name: str) -> bool:
    """Return whether `name` is one of the strips prepared for MatterSim."""
    return name.endswith(("_skybox_small.jpg", "_skybox_depth_small.png"))


def select_colour_names(files: ScanFiles, viewpoint: str) -> list[str]:
    """Return the raw faces of `viewpoint`, or its prepared strip if `files` has only that."""
    raw_names = list_raw_colour_names(viewpoint)
    prepared_name = get_prepared_colour_name(viewpoint)
    return [prepared_name] if _has_only_prepared(files, raw_names, prepared_name) else raw_names


def select_depth_names(files: ScanFiles, viewpoint: str) -> list[str]:
    """Return the raw frames of `viewpoint` and their calibration, or its prepared strip if `files` has only that."""
    raw_names = list_raw_depth_names(viewpoint)
    prepared_name = get_prepared_depth_name(viewpoint)
    if _has_only_prepared(files, raw_names, prepared_name):
        return [prepared_name]
    return [*raw_names, get_conf_name(files.scan)]


def _has_only_prepared(files: ScanFiles, raw_names: list[str], prepared_name: str) -> bool:
    """Preparation loses precision, so an incomplete set of raw images is an error and not a reason to use it."""
    return prepared_name in files.entries and not any(name in files.entries for name in raw_names)
