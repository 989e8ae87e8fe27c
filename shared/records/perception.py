"""Records computed from a viewpoint's images: instance labels, embeddings, Gaussians and REVERIE's objects."""

from dataclasses import dataclass
from typing import Generic, Protocol

import numpy as np
from jaxtyping import Float, Int

from gsvln.shared.records.base import OFFSETS, Array, Record, stored


@dataclass(frozen=True)
class GroupLabels(Record):
    """The instance segmentation of the six cube faces."""

    tier = "groups"
    labels: Int[np.ndarray, "6 size size"] = stored("u2", compressed=True)
    # 1 for a structural surface: a wall, a floor or a ceiling.
    is_room: Int[np.ndarray, " instance"] | None = stored("u1", offsets=OFFSETS, optional=True)


class SemanticTokens(Protocol):
    """The fields of `Tokens` that duplicate `Semantics`. Tokens are pooled from the records in this module."""

    @property
    def view_clip(self) -> Float[np.ndarray, "36 feature_dim"]: ...
    @property
    def instance_features(self) -> Float[np.ndarray, "instance feature_dim"]: ...
    @property
    def instance_directions(self) -> Float[np.ndarray, "instance 3"]: ...
    @property
    def instance_solid_angles(self) -> Float[np.ndarray, " instance"]: ...


@dataclass(frozen=True)
class Semantics(Record):
    """The image encoder's unit-length features of the 36 views and the instances, and the geometry of their masks."""

    tier = "embeddings"
    view_clip: Float[np.ndarray, "36 feature_dim"] = stored("f2")
    features: Float[np.ndarray, "instance feature_dim"] = stored("f2", offsets=OFFSETS)
    directions: Float[np.ndarray, "instance 3"] = stored("f2", offsets=OFFSETS)
    solid_angles: Float[np.ndarray, " instance"] = stored("f2", offsets=OFFSETS)

    @staticmethod
    def of(tokens: SemanticTokens) -> "Semantics":
        """Recover the semantics of a viewpoint from its `tokens`, which contain every field."""
        return Semantics(
            tokens.view_clip, tokens.instance_features, tokens.instance_directions, tokens.instance_solid_angles
        )


@dataclass(frozen=True)
class Gaussians(Record):
    """The 3D Gaussians of one viewpoint, which the paper calls the Egocentric Scene Map."""

    tier = "gaussians"
    means_m: Float[np.ndarray, "gaussian 3"] = stored("f2", offsets=OFFSETS, compressed=True)
    # Standard deviations along the Gaussian's principal axes.
    scales_m: Float[np.ndarray, "gaussian 3"] = stored("f2", offsets=OFFSETS, compressed=True)
    rotations: Float[np.ndarray, "gaussian 4"] = stored("i1", scale=127, offsets=OFFSETS)  # wxyz, not normalized
    opacities: Float[np.ndarray, " gaussian"] = stored("u1", scale=255, offsets=OFFSETS)
    colours: Float[np.ndarray, "gaussian 3"] = stored("u1", scale=255, offsets=OFFSETS)
    # Indices into the viewpoint's instances.
    instance_ids: Int[np.ndarray, " gaussian"] = stored("u2", offsets=OFFSETS, compressed=True)


@dataclass(frozen=True)
class Objects(Record, Generic[Array]):
    """REVERIE's annotated objects that are visible from the viewpoint."""

    tier = "objects"
    ids: Int[Array, " object"] = stored("i4", offsets=OFFSETS)
    features: Float[Array, "object feature_dim"] = stored("f2", offsets=OFFSETS, embedding=True)
    directions: Float[Array, "object 3"] = stored("f2", offsets=OFFSETS)
    sizes: Float[Array, "object 2"] = stored("f2", offsets=OFFSETS)  # width and height, in radians
