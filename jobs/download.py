"""Downloads the public graphs, annotations and models from pinned revisions, and verifies their checksums."""

import gzip
import hashlib
import http.client
import json
import logging
import re
import tarfile
import urllib.request
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from gsvln.shared import weights
from gsvln.shared.errors import UserError
from gsvln.shared.files import validate_writable, write_atomically

log = logging.getLogger(__name__)

MAX_EXTRACTED_BYTES = 512 << 20  # For one archive.
TIMEOUT_SECONDS = 60

MANUAL_DOWNLOAD_HINT = """\
R2R, REVERIE and the graphs derive from Matterport3D, and are for non-commercial research under its terms.

The scans need a manual download. Sign the terms at https://niessner.github.io/Matterport/ and send them to its
authors, who reply with a download script. Download the types matterport_skybox_images, undistorted_depth_images and
undistorted_camera_parameters into {data}/, which creates {data}/v1/scans. The zips may stay zipped.

`gsvln speak` writes synthetic instructions. The field uses PREVALENT's (Hao et al., CVPR 2020). The data linked from
https://github.com/cshizhe/VLN-DUET has them as R2R_prevalent_aug_train_enc.jsonl. Pass it to `gsvln train --augment`.

Then check the data with `gsvln doctor --data {data}`."""


@dataclass(frozen=True)
class Bundle:
    """A set of files at one commit of a public repository."""

    repository: str
    commit: str
    source_directory: str  # Relative to the repository's root.
    name_pattern: str  # A regular expression for paths relative to `source_directory`.
    target_directory: str  # Relative to the data directory.
    checksum: str  # Covers file names and contents, because the bytes of a commit's archive can change.


BUNDLES = {
    "graphs": Bundle(
        "peteanderson80/Matterport3DSimulator",
        "589d091b111333f9e9f9d6cfd021b2eb68435925",
        "connectivity",
        r"\w+_connectivity\.json",
        "connectivity",
        "7f070d12faa7d77620b85f538d0507c7caf8e603d36b0de5cc2f45a722aa02c0",
    ),
    "r2r": Bundle(  # R2R's authors link to an unversioned file host.
        "YicongHong/Fine-Grained-R2R",
        "305ed4cd219d79306bc38650899edc14cfdcfb69",
        "source/R2R-original",
        r"R2R_(train|val_seen|val_unseen|test)\.json",
        "annotations",
        "d29fe6936e3b2ae2e8ecbf95777fdf5d855033e6bb7c44f1d337996dd5e47596",
    ),
    "reverie": Bundle(
        "YuankaiQi/REVERIE",
        "0fe0955705c4c998729c33f59b1a4e965ab86e27",
        "tasks/REVERIE/data",
        r"(REVERIE_(train|val_seen|val_unseen|test)|BBox/\w+)\.json",
        "annotations",
        "e490491a476d2b3dfad508b738a5ad9341ee541dc165d6f046e6654af005361a",
    ),
}
MODELS = {
    "models": {
        weights.SAM: weights.SAM_FILES,
        weights.SIGLIP2_B16: weights.CLIP_FILES + weights.TOKENIZER_FILES,
        weights.CLIP_B32: weights.CLIP_FILES,
        weights.MINILM: weights.TEXT_FILES,
    },
    "paper-models": {weights.CLIP_B16: weights.CLIP_FILES, weights.BERT: weights.TEXT_FILES},
}


def download_parts(data_directory: Path, parts: Sequence[str], mirror: str) -> None:
    """Download each part that is missing. A failed part does not stop the others.

    Args:
        data_directory: Where to write graphs and annotations. Models go to the Hugging Face cache.
        parts: Keys of `BUNDLES` or `MODELS`.
        mirror: Base URL that serves `<owner>/<repository>/archive/<commit>.tar.gz`.
    """
    failed_parts = []
    for part in parts:
        try:
            if part in BUNDLES:
                _download_bundle(BUNDLES[part], data_directory / BUNDLES[part].target_directory, mirror)
            for name, file_names in MODELS.get(part, {}).items():
                weights.find_weights(name, file_names)
            log.info("%s: present, and the checksums match.", part)
        except UserError as error:
            log.error("%s", error)
            failed_parts.append(part)
    if failed_parts:
        raise UserError(f"not downloaded, for the reasons above: {', '.join(failed_parts)}.")


def compute_checksum(files: dict[str, bytes]) -> str:
    """Hash the names and contents of `files`."""
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def _download_bundle(bundle: Bundle, directory: Path, mirror: str) -> None:
    paths = {path.relative_to(directory).as_posix(): path for path in (*directory.glob("*"), *directory.glob("*/*"))}
    local_files = {name: path.read_bytes() for name, path in paths.items() if re.fullmatch(bundle.name_pattern, name)}
    if compute_checksum(local_files) == bundle.checksum:
        return
    validate_writable(directory, "Choose another directory with --data.")
    url = f"{mirror.rstrip('/')}/{bundle.repository}/archive/{bundle.commit}.tar.gz"
    files = _read_archive(url, bundle)
    if compute_checksum(files) != bundle.checksum:
        raise UserError(f"{url} fails its checksum, so nothing was written. Try again, or use another --mirror.")
    # Local files of another version must be neither replaced nor mixed with these.
    modified_names = [name for name, content in files.items() if local_files.get(name, content) != content]
    if modified_names:
        raise UserError(
            f"{directory / modified_names[0]} is not the published file ({len(modified_names)} differ), so nothing was "
            "written. Keep your version, or delete those files and repeat the command."
        )
    for name in files.keys() - local_files.keys():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(files[name])


def _read_archive(url: str, bundle: Bundle) -> dict[str, bytes]:
    member_pattern = re.compile(rf"[^/]+/{bundle.source_directory}/({bundle.name_pattern})")
    files = {}
    total_bytes = 0
    try:
        with (
            urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
            tqdm.wrapattr(response, "read", desc=bundle.repository) as stream,
            # tarfile's own mode "r|gz" raises TypeError on a truncated gzip header.
            gzip.GzipFile(fileobj=stream) as tar_stream,  # type: ignore[call-overload]
            tarfile.open(fileobj=tar_stream, mode="r|") as archive,
        ):
            for member in archive:
                match = member_pattern.fullmatch(member.name)
                if not (match and member.isfile()):
                    continue
                total_bytes += member.size
                if total_bytes > MAX_EXTRACTED_BYTES:
                    raise ValueError(f"its files exceed {MAX_EXTRACTED_BYTES >> 20} MiB")
                files[match[1]] = archive.extractfile(member).read()  # type: ignore[union-attr]
    except (OSError, ValueError, EOFError, tarfile.TarError, http.client.HTTPException, zlib.error) as error:
        raise UserError(f"{url} could not be read ({error}). Check the network, or use another --mirror.") from error
    return files
