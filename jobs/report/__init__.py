"""Self-contained HTML reports of a run or of a maps directory."""
