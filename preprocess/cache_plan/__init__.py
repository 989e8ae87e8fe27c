"""Decides which stages of which viewpoints are stale, and merges partial shards."""
