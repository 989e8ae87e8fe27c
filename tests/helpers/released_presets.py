"""Map presets of earlier releases, which tests and benchmarks compare against."""

from dataclasses import replace

from gsvln.preprocess.config import PRESETS, ClipConfig, FitConfig, GroupConfig, MapConfig, SeedConfig, SegmentConfig
from gsvln.shared import weights

# The default preset of 0.3.0, which assigned every pixel to its smallest mask.
BY_MASK = MapConfig(
    SegmentConfig(image_size=512, grid=3, prompts_per_round=14, min_quality=0.4, min_stability=0.6),
    GroupConfig(min_pixels=30, by="mask"),
    ClipConfig(weights.CLIP_B32, crop_size=128, instances="both"),
    SeedConfig(gaussians=24_000, outline_weight=0.0),
    FitConfig(steps=20),
)

MAP_PRESETS_0_4 = PRESETS | {
    "default": MapConfig(seed=SeedConfig(outline_weight=0.01)),
    "fast": replace(PRESETS["fast"], clip=ClipConfig(instances="faces"), fit=FitConfig()),
    "fine": replace(PRESETS["fine"], seed=SeedConfig(gaussians=50_000, outline_weight=0.01)),
}
