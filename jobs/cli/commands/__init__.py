"""The subcommands, one per module, in the order of --help. `submit` wraps these, so it is not among them."""

from gsvln.jobs.cli.command import Command
from gsvln.jobs.cli.commands.compare import Compare
from gsvln.jobs.cli.commands.demo import Demo
from gsvln.jobs.cli.commands.doctor import Doctor
from gsvln.jobs.cli.commands.download import Download
from gsvln.jobs.cli.commands.eval import Eval
from gsvln.jobs.cli.commands.export import Export
from gsvln.jobs.cli.commands.import_features import Import
from gsvln.jobs.cli.commands.info import Info
from gsvln.jobs.cli.commands.maps import Maps
from gsvln.jobs.cli.commands.objects import Objects
from gsvln.jobs.cli.commands.query import Query
from gsvln.jobs.cli.commands.report import Report
from gsvln.jobs.cli.commands.score import Score
from gsvln.jobs.cli.commands.speak import Speak
from gsvln.jobs.cli.commands.train import Train
from gsvln.jobs.cli.commands.view import View

COMMANDS: dict[str, type[Command]] = {
    "demo": Demo,
    "download": Download,
    "doctor": Doctor,
    "maps": Maps,
    "import": Import,
    "info": Info,
    "query": Query,
    "objects": Objects,
    "export": Export,
    "speak": Speak,
    "train": Train,
    "eval": Eval,
    "compare": Compare,
    "score": Score,
    "view": View,
    "report": Report,
}
