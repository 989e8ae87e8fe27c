"""`gsvln submit`: another command, run on a Ray cluster."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from gsvln.jobs.cli.command import Command
from gsvln.jobs.cli.commands import COMMANDS
from gsvln.jobs.cli.flags import CONFIG_TEXTS_FLAG
from gsvln.jobs.cli.parser import parse_arguments, read_config_texts, resolve_command
from gsvln.jobs.cli.settings import Option, get_settings


@dataclass(frozen=True, kw_only=True)
class Submit(Command):
    """Run a gsvln command on a Ray cluster: gsvln submit --address URL -- maps --data DIR."""

    command: Annotated[tuple[str, ...], Option(positional=True)]
    """The command and its flags, after --, as in `gsvln submit -- maps`."""
    address: str = "http://127.0.0.1:8265"
    """URL of the head's dashboard, through a tunnel if this machine is not the head."""
    workdir: Path | None = None
    """Working directory on the cluster, for relative paths. By default the current one."""

    def run(self) -> int:
        from gsvln.jobs.cluster.submit import submit_job

        return submit_job(self.address, self.build_remote_arguments(), self.workdir or Path.cwd())

    def build_remote_arguments(self) -> list[str]:
        """Validate the command, so that a mistake fails before it is queued, and return it as the cluster runs it."""
        command_type, flags = parse_arguments(self.command, COMMANDS)
        config_texts = read_config_texts(flags)
        # The shards and the run are on the cluster, while the config files are on this machine.
        command = resolve_command(command_type, flags, config_texts, read_stored=False)
        name, *arguments = self.command
        added_flags = []
        if config_texts:
            added_flags.append(f"{CONFIG_TEXTS_FLAG}={json.dumps(config_texts)}")
        if "address" in get_settings(command_type) and "address" not in command.explicit_keys:
            added_flags.append("--address=auto")
        return [name, *added_flags, *arguments]
