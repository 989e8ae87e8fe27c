"""`gsvln.Maps`: reads, renders and queries a directory of shards."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from pathlib import Path

import numpy as np
from jaxtyping import Float

from gsvln.preprocess.query.confidence import ObjectMatcher
from gsvln.preprocess.query.objects import MergedObject, list_objects
from gsvln.preprocess.query.search import Match, search_objects
from gsvln.preprocess.query.text_scorer import TextScorer
from gsvln.preprocess.visualization.rendering import RenderedImage, read_antialiased_gaussians, render_view
from gsvln.shared.data import validate_known_id
from gsvln.shared.errors import UserError
from gsvln.shared.geometry import VIEW_HEIGHT, VIEW_WIDTH
from gsvln.shared.records import Gaussians, Tokens
from gsvln.shared.store import Shard
from gsvln.shared.store.directory import list_scans, open_shard

MAX_IMAGE_SIDE_PX = 4096


class Maps:
    """A directory of shards. A call that needs data which a shard lacks raises `UserError`.

    Args:
        folder: Directory of the shards.
        clip: Name or path of the encoder that built them, if it is not where they recorded it.
    """

    def __init__(self, folder: str | Path, clip: str | None = None) -> None:
        self.folder = Path(folder)
        self.scans = list_scans(self.folder)
        self._clip = clip
        self._scorers_by_fingerprint: dict[str, TextScorer] = {}

    def shard(self, scan: str) -> Shard:
        """Open the shard of `scan` for repeated reads. Use it as a context manager."""
        validate_known_id("scan", scan, self.scans, self.folder)
        return open_shard(self.folder, scan)

    def viewpoints(self, scan: str) -> dict[str, Float[np.ndarray, "3"]]:
        """Return the world-frame position in metres of every viewpoint of `scan`, by id."""
        with self.shard(scan) as shard:
            return dict(zip(shard.viewpoints, shard.positions_m, strict=True))

    def gaussians(self, scan: str, viewpoint: str) -> Gaussians:
        """Read the Gaussians of `viewpoint` in `scan`. Maps built without depth have zero rows."""
        with self.shard(scan) as shard:
            return shard.gaussians(viewpoint)

    def tokens(self, scan: str, viewpoint: str) -> Tokens:
        """Read the tokens of `viewpoint` in `scan`, for all levels."""
        with self.shard(scan) as shard:
            return shard.tokens(viewpoint)

    def render(
        self,
        scan: str,
        viewpoint: str,
        heading: float = 0.0,
        elevation: float = 0.0,
        width: int = VIEW_WIDTH,
        height: int = VIEW_HEIGHT,
    ) -> RenderedImage:
        """Render the colour and depth of a viewpoint's map on the CPU, with a vertical field of view of 60°.

        Args:
            scan: Scan id.
            viewpoint: Viewpoint id. The camera is at its position.
            heading: Radians clockwise from +y.
            elevation: Radians above the horizon.
            width: Image width in pixels, at most 4096.
            height: Image height in pixels, at most 4096.
        """
        for name, side_px in (("width", width), ("height", height)):
            if not isinstance(side_px, Integral) or not 1 <= side_px <= MAX_IMAGE_SIDE_PX:
                raise UserError(f"{name} must be an integer from 1 to {MAX_IMAGE_SIDE_PX}, got {side_px!r}.")
        for name, angle in (("heading", heading), ("elevation", elevation)):
            if not isinstance(angle, Real) or not math.isfinite(angle):
                raise UserError(f"{name} must be a finite number of radians, got {angle!r}.")
        with self.shard(scan) as shard:
            if shard.read_settings(Gaussians.tier).get("no_depth"):
                raise UserError(
                    f"{shard.path} was built with `gsvln maps --no-depth`, so it has no Gaussians to render. "
                    "Use maps that were built with depth."
                )
            gaussians = read_antialiased_gaussians(shard, viewpoint)
        return render_view(gaussians, heading, elevation, int(width), int(height))

    def query(
        self,
        text: str,
        scan: str | None = None,
        viewpoint: str | None = None,
        top: int = 5,
        names: Sequence[str] | None = None,
    ) -> list[Match]:
        """Return the objects that best match `text`, in descending order of confidence.

        Args:
            text: The query, such as "a bed".
            scan: The scan to search. By default, all scans.
            viewpoint: If set, only this viewpoint's instances are searched.
            top: Maximum number of matches.
            names: Candidate labels for `Match.name`. By default, common indoor labels.
        """
        if not isinstance(top, Integral) or top < 1:
            raise UserError(f"top must be an integer >= 1, got {top!r}.")
        labels = _parse_labels(names)
        scans = [scan] if scan else self.scans
        return search_objects(self.folder, scans, self.get_text_scorer(scans[0]), text, top, labels, viewpoint)

    def scores(self, text: str, scan: str) -> Float[np.ndarray, " instance"]:
        """Return the cosine similarity to `text` of every instance of `scan`, in the order of its viewpoints."""
        with self.shard(scan) as shard:
            features = shard.read_array(Tokens.tier, "instance_features")
        return self.get_text_scorer(scan).score_text(text, features)

    def confidences(self, text: str, scan: str) -> Float[np.ndarray, " instance"]:
        """Return, in the order of `scores`, the probability that `text` describes every instance's object."""
        with self.shard(scan) as shard:
            matcher = ObjectMatcher.from_shard(shard, self.get_text_scorer(scan))
        return matcher.match_text(text)[matcher.object_ids]

    def objects(self, scan: str, names: Sequence[str] | None = None, include_all: bool = False) -> list[MergedObject]:
        """Return the objects of `scan`, merged across viewpoints. An object's id is its index.

        Args:
            scan: Scan id.
            names: Candidate labels for `MergedObject.name`. By default, common indoor labels.
            include_all: Whether to append the structural surfaces and the unconfirmed fragments.
        """
        labels = _parse_labels(names)
        with self.shard(scan) as shard:
            return list_objects(shard, self.get_text_scorer(scan), labels, include_all)

    def get_text_scorer(self, scan: str) -> TextScorer:
        """Return the scorer for the instances of `scan`. Scans that were built with equal settings have the same."""
        with self.shard(scan) as shard:
            if not shard.has_map:
                raise UserError(
                    f"{shard.path} has imported view features and no map, so it has no instances to match to a text. "
                    "Use maps that `gsvln maps` built."
                )
            fingerprint = shard.read_attribute(Tokens.tier, "fingerprint")
            if fingerprint not in self._scorers_by_fingerprint:
                self._scorers_by_fingerprint[fingerprint] = TextScorer.from_shard(shard, self._clip)
        return self._scorers_by_fingerprint[fingerprint]


def _parse_labels(names: Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    labels = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else []
    if not labels or not all(isinstance(label, str) for label in labels):
        raise UserError(f"names must be a non-empty list of strings, got {names!r:.80}.")
    return labels
