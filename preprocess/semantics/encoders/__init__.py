"""Image-text encoders: CLIP, SigLIP and any other open_clip model."""
