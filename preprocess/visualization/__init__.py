"""Whole-scan Gaussians and rendered images, for the viewer, reports and exports."""
