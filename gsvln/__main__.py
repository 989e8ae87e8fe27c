"""`python -m gsvln` is the `gsvln` command."""

from gsvln.jobs.cli import main

raise SystemExit(main())
