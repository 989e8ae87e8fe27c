"""Checks that the flags named in a message exist."""

import re

from gsvln.jobs.cli import ALL_COMMANDS
from gsvln.jobs.cli.settings import get_settings

FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*(?:\.[a-z][\w-]*)?")
QUOTED = re.compile(r"`(\w+) ([^`]*)`")


def list_flags(command):
    """Return the flags that the help of `command` lists."""
    settings = get_settings(ALL_COMMANDS[command]).values()
    return {setting.documented_flag for setting in settings if not setting.option.positional} | {"--help", "--config"}


def is_known_flag(command, flag):
    """Return whether `command` accepts `flag`. The help omits the positive form of a boolean that defaults to true."""
    settings = get_settings(ALL_COMMANDS[command]).values()
    return flag in list_flags(command) or any(setting.flag == flag for setting in settings)


def find_unknown_flags(message, printed_by):
    """Return "command --flag" for every flag in `message` that its command lacks.

    A flag belongs to the command that it is quoted with, or else to every command in `printed_by`.
    """
    uses = [(arguments.split()[0], arguments) for program, arguments in QUOTED.findall(message) if program == "gsvln"]
    uses += [(command, QUOTED.sub("", message)) for command in printed_by]
    return [
        f"{command} {flag}" for command, text in uses for flag in FLAG.findall(text) if not is_known_flag(command, flag)
    ]
