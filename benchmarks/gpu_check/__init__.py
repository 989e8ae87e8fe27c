"""`make gpu-check`: tests and times the GPU path, without Ray, a network or any installation.

It runs in a GPU node's existing environment, so it must support Python 3.12 and import neither Ray nor tyro.
"""
