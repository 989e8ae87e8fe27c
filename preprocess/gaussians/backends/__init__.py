"""Rasterizers: a Numba one for CPUs, and gsplat for GPUs."""
