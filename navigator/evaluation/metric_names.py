"""The display names, units and directions of the metrics."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """How a metric is displayed."""

    short: str  # the abbreviation
    name: str
    unit: str = "%"
    better: str = "higher"  # "higher", "lower", or "" for neither

    @property
    def heading(self) -> str:
        """Return the metric's column heading, with an arrow in the direction of better values."""
        return self.short + {"higher": " ↑", "lower": " ↓"}.get(self.better, "")


METRICS = {
    "tl": Metric("TL", "Trajectory length", "m", better=""),
    "ne": Metric("NE", "Navigation error", "m", better="lower"),
    "sr": Metric("SR", "Success rate"),
    "osr": Metric("OSR", "Oracle success rate"),
    "spl": Metric("SPL", "Success weighted by path length"),
    "spl_reference": Metric("SPL-ref", "SPL with the ground-truth path's length"),
    "ndtw": Metric("nDTW", "Normalized dynamic time warping"),
    "sdtw": Metric("SDTW", "Success weighted by nDTW"),
    "cls": Metric("CLS", "Coverage weighted by length score"),
    "rgs": Metric("RGS", "Remote grounding success"),
    "rgspl": Metric("RGSPL", "RGS weighted by path length"),
}
