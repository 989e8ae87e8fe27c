"""Import and export of other projects' feature files."""
