"""The interactive 3D viewer."""
