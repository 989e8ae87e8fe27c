"""Open-Set Semantic Grouping (equation 7): segmentation, grouping across cube faces, and embedding."""
