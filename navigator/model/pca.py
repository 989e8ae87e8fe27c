"""PCA of the encoder's feature vectors, applied once when tokens are loaded."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor, nn

from gsvln.navigator.data.feature_store import FeatureStore, RecordType
from gsvln.shared.records import Record

# Partial whitening: each component is scaled by its variance to this power. High-variance components, which encode the
# category, keep a better ratio to the training noise than low-variance ones, which identify the individual instance.
WHITENING_EXPONENT = -0.25
MAX_SAMPLE_COUNT = 20_000


def sample_vectors(vectors: Float[Tensor, "vector feature_dim"]) -> Float[Tensor, "sample feature_dim"]:
    """Select at most `MAX_SAMPLE_COUNT` of `vectors`, at a constant stride."""
    return vectors[:: len(vectors) // MAX_SAMPLE_COUNT + 1]


class Pca(nn.Module):
    """A partially whitened projection from at most `feature_dim` dimensions to `component_count`."""

    mean: Float[Tensor, " feature_dim"]
    basis: Float[Tensor, "component feature_dim"]

    def __init__(self, feature_dim: int, component_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_dim))
        self.register_buffer("basis", torch.eye(component_count, feature_dim))

    def fit_projection(self, vectors: Float[Tensor, "vector feature_dim"]) -> None:
        """Fit the projection so that the components of `vectors` have a mean variance of 1.

        Zero vectors are padding, and are ignored. With fewer than two others, the projection is unchanged.
        """
        sample = sample_vectors(vectors).double().cpu()
        sample = sample[sample.any(1)]
        if len(sample) < 2:
            return
        feature_dim = sample.shape[1]
        eigenvalues, eigenvectors = torch.linalg.eigh(sample.T.cov())  # in ascending order
        variances = eigenvalues.flip(-1)[: len(self.basis)]  # [component]
        axes = eigenvectors.flip(-1)[:, : len(self.basis)]  # [feature_dim component]
        scales = variances.clamp(min=1e-4 * float(variances[0]) + 1e-12) ** WHITENING_EXPONENT
        output_std = (variances * scales**2).mean().sqrt().clamp(min=1e-3)
        self.mean[:feature_dim] = sample.mean(0)
        self.basis[: len(scales), :feature_dim] = (axes * scales / output_std).T

    def forward(self, vectors: Float[Tensor, "*batch feature_dim"]) -> Float[Tensor, "*batch component"]:
        """Project `vectors`, preserving their dtype and device."""
        feature_dim = vectors.shape[-1]
        centred = vectors.to(self.mean) - self.mean[:feature_dim]
        return (centred @ self.basis[:, :feature_dim].T).to(vectors)


class RecordPcas(nn.ModuleDict):
    """One `Pca` for each embedding field of `record_types`."""

    def __init__(self, record_types: Sequence[RecordType], feature_dim: int, component_count: int) -> None:
        keys = [key for record_type in record_types for key in _get_module_keys(record_type).values()]
        super().__init__({key: Pca(feature_dim, component_count) for key in keys})

    def fit_sample(self, sample: FeatureStore) -> None:
        """Fit every PCA on `sample`, the unreduced tokens of some training scans."""
        for record_type, record in sample.records.items():
            for field in _get_module_keys(record_type):
                self.get_pca(record_type, field).fit_projection(getattr(record, field).flatten(0, -2))

    def get_pca(self, record_type: RecordType, field: str) -> Pca:
        """Return the PCA of `field` in `record_type`."""
        return cast(Pca, self[_get_module_keys(record_type)[field]])

    def forward(self, record: Record) -> Record:
        """Return a copy of `record` with every embedding field projected."""
        module_keys = _get_module_keys(type(record))
        projected = {field: self[key](getattr(record, field)) for field, key in module_keys.items()}
        return replace(record, **projected)


def _get_module_keys(record_type: RecordType) -> dict[str, str]:
    """Map each embedding field of `record_type` to the name of its PCA in checkpoints."""
    storages = record_type.get_storage_specs()
    return {field: f"{record_type.tier}_{field}" for field, storage in storages.items() if storage.embedding}
