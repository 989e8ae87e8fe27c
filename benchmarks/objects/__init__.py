"""`make bench-objects`: how well the maps segment, classify and merge objects."""
