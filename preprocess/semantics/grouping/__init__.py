"""Grouping: from overlapping masks and depth to a partition of the panorama."""
