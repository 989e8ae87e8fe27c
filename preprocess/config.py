"""Settings of map building, and the named presets.

Field names are stored in shards and name the flags. A field's docstring is its help text.
"""

from dataclasses import dataclass
from typing import Literal

from gsvln.shared import weights
from gsvln.shared.errors import UserError, validate_finite_fields

Source = Literal["matterport", "mattersim", "equirect"]
PoseForm = Literal["camera-to-world", "transposed", "world-to-camera"]
DepthKind = Literal["range", "cube", "horizontal"]
CAPTURE_UNITS_PER_M = 1000
MAX_INSTANCES_LIMIT = 4096


@dataclass(frozen=True)
class ModelKind:
    """How to load one family of segmenters or encoders."""

    loader: str
    """Import path (`module:name`) of a callable that takes the weights, the config section and a device."""
    files: tuple[str, ...]
    """Files required in the model's directory, with the weights first."""


SEGMENTERS = {
    "sam": ModelKind("gsvln.preprocess.semantics.segmenters.prompting:SamSegmenter.from_weights", weights.SAM_FILES),
}
ENCODERS = {
    "open_clip": ModelKind("gsvln.preprocess.semantics.encoders.open_clip:load_open_clip", weights.CLIP_FILES),
}


@dataclass(frozen=True)
class SegmentConfig:
    """Automatic mask generation on the cube faces."""

    model: str = weights.SAM
    """Segmenter: SAM 2.1 as a Hugging Face name or directory, or a checkpoint (.pth) of Meta's SAM ViT-B, L or H."""
    image_size: int = 768
    """Input resolution of SAM 2.1 in pixels, a multiple of 32. Mask quality drops sharply below 384."""
    grid: int = 4
    """Points per side of the initial grid of prompts."""
    rounds: int = 3
    """Additional rounds of prompts, sampled from the pixels that no mask covers yet."""
    prompts_per_round: int = 24
    """Maximum number of prompts per face in an additional round."""
    min_quality: float = 0.5
    """Minimum predicted IoU of a mask. SAM underestimates it at low resolutions, even for good masks."""
    min_stability: float = 0.7
    """Minimum stability score: the IoU between the masks at logit thresholds of +1 and -1."""
    kind: str = "sam"
    """Implementation that runs the model: a key of SEGMENTERS in preprocess/config.py."""


@dataclass(frozen=True)
class GroupConfig:
    """Grouping of pixels into instances."""

    max_instances: int = 128
    """Maximum number of instances per viewpoint. The smallest are merged into their neighbours."""
    min_pixels: int = 24
    """Minimum area of an instance, in pixels of the fitted faces."""
    by: Literal["object", "mask"] = "object"
    """object: merge masks into objects with the help of depth. mask: assign a pixel to the smallest mask over it."""


@dataclass(frozen=True)
class ClipConfig:
    """Embedding of views and instances with an image-text encoder."""

    model: str = weights.SIGLIP2_B16
    """Image-text encoder: any open_clip model, as a Hugging Face name or directory."""
    view_size: int = 224
    """Input resolution of the 36 views in pixels, a multiple of 32. Some models accept only their native resolution."""
    crop_size: int = 224
    """Input resolution of the crop of an instance or a REVERIE object in pixels, a multiple of 32."""
    instances: Literal["masked", "faces", "crop", "region", "both"] = "masked"
    """Source of an instance's feature. masked: its pixels in a crop and on the cube faces. faces: the cube faces, which
    also give the view features. crop: the whole crop. region: its region of a view. both: crop and region."""
    kind: str = "open_clip"
    """Implementation that runs the model: a key of ENCODERS in preprocess/config.py."""
    max_crops: int = 0
    """With --clip.instances faces, this many of the largest objects also get a masked crop at a reduced resolution."""


@dataclass(frozen=True)
class SeedConfig:
    """Initialization of the Gaussians from the point cloud."""

    gaussians: int = 24_500
    """Number of Gaussians per viewpoint. A Gaussian takes about 17 bytes on disk."""
    placement: Literal["adaptive", "even"] = "adaptive"
    """adaptive: flat Gaussians, denser at edges and texture. even: isotropic Gaussians, uniform over the pixels."""
    outline_weight: float = 0.02
    """Extra density of adaptive Gaussians along the outlines of thin instances, which preserves their shapes."""


@dataclass(frozen=True)
class FitConfig:
    """Optimization of the Gaussians by differentiable rendering."""

    face_size: int = 224
    """Resolution in pixels of the six cube faces that are grouped and fitted, a multiple of 16."""
    steps: int = 25
    """Optimizer steps per viewpoint."""
    sigma: Literal["code", "mean"] = "code"
    """The rendered semantic attribute. code: three numbers that distinguish groups. mean: the CLIP feature's mean."""
    ssim_stride: int = 3
    """Stride of the SSIM windows in pixels. They are 11 pixels wide, so a small stride still covers every pixel."""


@dataclass(frozen=True)
class CaptureConfig:
    """Pose and depth conventions of equirectangular panoramas."""

    pose_form: PoseForm | None = None
    """Each capture setting is inferred per building unless it is stated. camera-to-world: rot.txt as documented.
    transposed: its transpose, with the position in tran.txt. world-to-camera: extrinsics, as in rot @ p + tran."""
    camera_axes: str | None = None
    """Directions of the camera's x, y and z, from Right, Left, Up, Down, Forward (the image centre) and Back:
    RUB for OpenGL and Habitat, RDF for OpenCV and COLMAP, FLU for ROS, RUF for Unity."""
    world_axes: str | None = None
    """Directions of the world's x, y and z, in the same letters: RUB for y up, RFU for z up, RDF for y down."""
    position_axes: str | None = None
    """The world axes of tran.txt, if they differ from those of rot.txt."""
    position_units_per_m: float | None = None
    """Unit of tran.txt: 1 for metres, 100 for centimetres, 1000 for millimetres."""
    depth_kind: DepthKind | None = None
    """range: along the ray. cube: planar depth of the six cube faces. horizontal: distance from the vertical axis."""
    skip_check: bool = False
    """Infer and check nothing: use the stated convention, and the documented one for the rest."""

    def __post_init__(self) -> None:
        for name in ("camera_axes", "world_axes", "position_axes"):
            code = getattr(self, name)
            flag = "--capture." + name.replace("_", "-")
            if code is not None and sorted(code.translate(str.maketrans("LDB", "RUF"))) != ["F", "R", "U"]:
                raise UserError(
                    f"{flag} must be three letters, one each of R or L, U or D, and "
                    f"F or B, such as RUB or RDF, got {code!r}."
                )
        if self.position_units_per_m is not None and self.position_units_per_m <= 0:
            raise UserError(f"--capture.position-units-per-m must be > 0, got {self.position_units_per_m}.")


@dataclass(frozen=True)
class MapConfig:
    """All settings that determine the contents of a map. Construction validates them."""

    segment: SegmentConfig = SegmentConfig()
    group: GroupConfig = GroupConfig()
    clip: ClipConfig = ClipConfig()
    seed: SeedConfig = SeedConfig()
    fit: FitConfig = FitConfig()
    source: Source = "matterport"
    """Matterport3D's files, MatterSim's renderings, or posed equirectangular panoramas (docs/custom-buildings.md)."""
    depth_units_per_m: float | None = None
    """Unit of equirectangular depth. By default a PNG has millimetres and floats have metres, unless the poses show
    another usual unit."""
    no_depth: bool = False
    """Read only the colour images: build view features, and instances with their directions, but no Gaussians."""
    capture: CaptureConfig = CaptureConfig()

    def __post_init__(self) -> None:
        validate_finite_fields(self)
        _validate_size("--segment.image-size", self.segment.image_size, multiple=32, maximum=2048)
        _validate_size("--fit.face-size", self.fit.face_size, multiple=16, maximum=1024)
        _validate_size("--clip.view-size", self.clip.view_size, multiple=32, maximum=672)
        _validate_size("--clip.crop-size", self.clip.crop_size, multiple=32, maximum=672)
        _validate_minimum("--segment.grid", self.segment.grid, 1)
        _validate_minimum("--segment.rounds", self.segment.rounds, 0)
        _validate_minimum("--segment.prompts-per-round", self.segment.prompts_per_round, 1)
        _validate_minimum("--clip.max-crops", self.clip.max_crops, 0)
        _validate_minimum("--seed.gaussians", self.seed.gaussians, 1)
        _validate_minimum("--seed.outline-weight", self.seed.outline_weight, 0)
        _validate_minimum("--fit.steps", self.fit.steps, 0)
        _validate_minimum("--fit.ssim-stride", self.fit.ssim_stride, 1)
        if not 1 <= self.group.max_instances <= MAX_INSTANCES_LIMIT:
            raise UserError(
                f"--group.max-instances must be between 1 and {MAX_INSTANCES_LIMIT}, got {self.group.max_instances}."
            )
        if self.segment.kind not in SEGMENTERS:
            raise UserError(f"--segment.kind must be one of {', '.join(SEGMENTERS)}, got {self.segment.kind!r}.")
        if self.clip.kind not in ENCODERS:
            raise UserError(f"--clip.kind must be one of {', '.join(ENCODERS)}, got {self.clip.kind!r}.")
        self._validate_source()

    def _validate_source(self) -> None:
        if self.capture != CaptureConfig() and self.source != "equirect":
            raise UserError(f"the capture settings require --source equirect, got {self.source}.")
        if self.depth_units_per_m is not None and self.source != "equirect":
            raise UserError(f"--depth-units-per-m requires --source equirect, got {self.source}.")
        if self.depth_units_per_m is not None and self.depth_units_per_m <= 0:
            raise UserError(f"--depth-units-per-m must be > 0, got {self.depth_units_per_m}.")
        if self.no_depth and self.source == "mattersim":
            raise UserError("--no-depth cannot be used with --source mattersim, which renders both colour and depth.")


def _validate_size(flag: str, size: int, multiple: int, maximum: int) -> None:
    if size not in range(multiple, maximum + 1, multiple):
        raise UserError(f"{flag} must be a multiple of {multiple}, up to {maximum}, got {size}.")


def _validate_minimum(flag: str, value: float, minimum: int) -> None:
    if value < minimum:
        raise UserError(f"{flag} must be >= {minimum}, got {value}.")


PRESETS = {
    "default": MapConfig(),
    "fast": MapConfig(
        SegmentConfig(image_size=384, grid=3, prompts_per_round=14, min_quality=0.4, min_stability=0.6),
        clip=ClipConfig(instances="faces", max_crops=32),
        seed=SeedConfig(outline_weight=0.01),
        fit=FitConfig(steps=15),
    ),
    "fine": MapConfig(
        SegmentConfig(image_size=1024, grid=8, rounds=4, min_quality=0.6, min_stability=0.8),
        GroupConfig(max_instances=256, min_pixels=16),
        ClipConfig(),
        SeedConfig(gaussians=50_000),
        FitConfig(steps=60),
    ),
    "paper": MapConfig(
        SegmentConfig(image_size=1024, grid=32, rounds=0, prompts_per_round=14, min_quality=0.88, min_stability=0.95),
        GroupConfig(max_instances=256, min_pixels=30, by="mask"),
        ClipConfig(weights.CLIP_B16, instances="crop"),
        SeedConfig(gaussians=50_000, placement="even", outline_weight=0.0),
        FitConfig(steps=15, sigma="mean", ssim_stride=1),
    ),
}
