"""Writes the .ply format of 3D Gaussian Splatting, which standard viewers and editors read."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from gsvln.shared.files import write_atomically
from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.records import Gaussians

SH_C0 = 0.28209479177387814  # The spherical harmonic of degree 0, 1 / (2√π).
FLOAT_PROPERTIES = "x y z nx ny nz f_dc_0 f_dc_1 f_dc_2 opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3"


def write_ply(
    path: Path,
    gaussians: Gaussians,
    origin_m: Float[np.ndarray, "3"],
    int_properties: Mapping[str, Int[np.ndarray, " gaussian"]],
) -> None:
    """Write a binary .ply with colours as SH coefficients of degree 0, opacities as logits, and scales as logarithms.

    Args:
        path: The file to write.
        gaussians: Gaussians relative to `origin_m`.
        origin_m: Their origin in the world frame. Unless it is zero, a header comment records it.
        int_properties: Additional per-vertex properties, by name.
    """
    float_names = FLOAT_PROPERTIES.split()
    vertex_count = len(gaussians.means_m)
    vertex_dtype = [("floats", "<f4", len(float_names)), *((name, "<i4") for name in int_properties)]
    vertices = np.empty(vertex_count, vertex_dtype)
    opacities = gaussians.opacities.clip(1e-4, 1 - 1e-4)
    vertices["floats"] = np.column_stack(
        [
            gaussians.means_m,
            np.zeros_like(gaussians.means_m),  # The format has normals, and does not use them.
            (gaussians.colours - 0.5) / SH_C0,
            np.log(opacities / (1 - opacities)),
            np.log(gaussians.scales_m.clip(1e-7)),
            normalize_vectors(gaussians.rotations),
        ]
    )
    for name, values in int_properties.items():
        vertices[name] = values

    header = ["ply", "format binary_little_endian 1.0"]
    if origin_m.any():
        header.append("comment origin_m {:.0f} {:.0f} {:.0f}".format(*origin_m))
    header.append(f"element vertex {vertex_count}")
    header += [f"property float {name}" for name in float_names]
    header += [f"property int {name}" for name in int_properties]
    header.append("end_header\n")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write("\n".join(header).encode())
        file.write(vertices.data)
