"""Run directories: metadata, checkpoints, migrations and compatibility."""
