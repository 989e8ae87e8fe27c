"""The speaker, which generates synthetic instructions for new paths, as data augmentation."""
