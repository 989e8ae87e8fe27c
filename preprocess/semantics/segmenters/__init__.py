"""Segmenters: SAM 1 and SAM 2.1 behind one prompting loop."""
