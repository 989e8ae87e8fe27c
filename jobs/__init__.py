"""Entry points: the command line, the Python API, Ray, the reports and the viewer."""
