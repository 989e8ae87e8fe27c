"""The Egocentric Scene Map: initialization, rendering and optimization of 3D Gaussians."""
