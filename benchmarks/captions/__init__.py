"""`make bench-captions`: real graphs and instructions, with text embeddings of captions as proxy features."""
