"""Code common to map building and navigation: geometry, graphs, data paths, records and the shard store."""
