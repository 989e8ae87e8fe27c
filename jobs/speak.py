"""`gsvln speak`: locks the output file, and runs the speaker with the text encoder of the maps."""

from functools import partial
from pathlib import Path

from gsvln.jobs.calibration import embed_words
from gsvln.navigator.config import SpeakerConfig
from gsvln.navigator.environment.tasks import Task
from gsvln.navigator.speaker.job import SpeakerJob
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.files import lock_file, validate_writable


def generate_instructions(
    data: DataDirectory, maps: Path, task: Task, output_path: Path, config: SpeakerConfig, clip: str | None = None
) -> None:
    """Train a speaker, and write synthetic episodes for data augmentation.

    Args:
        data: The data directory, whose train split the speaker imitates.
        maps: Directory of the shards.
        task: R2R or REVERIE.
        output_path: A .jsonl file that does not exist yet.
        config: The speaker's settings.
        clip: Name or path of the maps' text encoder, if it is not where the shards recorded it.
    """
    if output_path.suffix != ".jsonl":
        raise UserError(f"--out must end in .jsonl, got {output_path}.")
    if output_path.exists():
        raise UserError(f"--out must name a new file, but {output_path} exists.")
    validate_writable(output_path.parent)
    job = SpeakerJob(data, maps, task, config, partial(embed_words, clip=clip))
    lock_path = output_path.with_name(f".{output_path.name}.lock")
    with lock_file(lock_path, f"another `gsvln speak` is writing {output_path}. Choose another --out."):
        try:
            job.write_episodes(output_path)
        finally:
            lock_path.unlink(missing_ok=True)
