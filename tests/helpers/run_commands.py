"""Runs commands through the `gsvln` fixture, and checks their exit status."""

import json


def run_successfully(gsvln, *arguments):
    """Run a command that must succeed, and return its standard output."""
    status, output, messages = gsvln(*arguments)
    assert status == 0, messages
    return output


def run_failing(gsvln, *arguments):
    """Run a command that must fail with a user error, and return its messages."""
    status, _, messages = gsvln(*arguments)
    assert status == 1, messages
    return messages


def evaluate_run(gsvln, run, *flags):
    """Run `gsvln eval` on `run` with `flags`, and return its JSON result."""
    return json.loads(run_successfully(gsvln, "eval", "--run", run, "--json", *flags))
