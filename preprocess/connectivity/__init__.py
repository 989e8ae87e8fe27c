"""Connectivity graphs for custom buildings, generated from depth."""
