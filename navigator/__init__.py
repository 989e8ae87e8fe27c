"""The navigator, which predicts actions from instructions and precomputed maps."""
