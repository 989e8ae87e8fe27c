"""Reads each supported on-disk layout into a `Panorama`. Start with `base.PanoramaSource`."""
