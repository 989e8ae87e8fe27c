"""`make bench-buildings`: the map ablation, on real instructions and annotated boxes (oracle perception)."""
