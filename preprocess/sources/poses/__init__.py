"""Infers and validates the pose convention and depth unit of a capture."""
