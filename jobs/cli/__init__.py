"""Entry point of the `gsvln` program. Heavy libraries are imported only when a command runs, so --help is fast."""

import logging
import signal
import sys
from collections.abc import Sequence
from io import TextIOWrapper
from typing import cast

from gsvln.jobs.cli.command import Command
from gsvln.jobs.cli.commands import COMMANDS
from gsvln.jobs.cli.commands.submit import Submit
from gsvln.jobs.cli.parser import parse_command
from gsvln.jobs.process import prepare_process
from gsvln.shared.errors import UserError

log = logging.getLogger(__name__)

ALL_COMMANDS: dict[str, type[Command]] = {**COMMANDS, "submit": Submit}
INTERRUPTED_STATUS = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (by default `sys.argv[1:]`) and return its exit status.

    A `UserError` or `OSError` is logged as one message, without a traceback.
    """
    prepare_process()
    # Some locales cannot encode the arrows in table headings.
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    # A scheduler's SIGTERM must clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command = parse_command(sys.argv[1:] if arguments is None else arguments, ALL_COMMANDS)
        return command.run() or 0
    except (UserError, OSError) as error:
        log.error("%s", error)
        return 1
    except KeyboardInterrupt:
        log.error("stopped. Finished work is kept: repeat the command to resume.")
        return INTERRUPTED_STATUS
