"""Text queries over finished maps, and objects merged across viewpoints."""
