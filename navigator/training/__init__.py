"""Training: the objectives, the optimizer, the training loop and the job that prepares them."""
