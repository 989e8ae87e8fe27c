"""`gsvln info`: statistics of a directory of shards."""

from dataclasses import dataclass

from gsvln.jobs.cli.command import Command, JsonOutput, PositionalMaps
from gsvln.jobs.formatting import format_summary, print_result


@dataclass(frozen=True, kw_only=True)
class Info(Command):
    """Summarize a directory of shards."""

    maps: PositionalMaps
    json: JsonOutput = False

    def run(self) -> None:
        from gsvln.preprocess.summary import summarize_maps

        print_result(summarize_maps(self.maps), self.json, format_summary)
