"""Episodes, annotations, features, sampling and augmentation."""
