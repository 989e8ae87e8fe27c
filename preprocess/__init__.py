"""Map construction from panoramas, and queries over finished maps."""
