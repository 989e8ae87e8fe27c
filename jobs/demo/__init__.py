"""`gsvln demo`: generated houses, and the whole pipeline run on them."""
