"""Evaluation: inference, prediction files, metrics, bootstrap intervals and comparisons."""
