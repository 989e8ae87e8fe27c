"""Resolves the name or path of a pretrained model to local files, and verifies their checksums."""

from dataclasses import dataclass
from pathlib import Path

from gsvln.shared.errors import UserError
from gsvln.shared.files import hash_file

SAM = "facebook/sam2.1-hiera-tiny"
CLIP_B32 = "timm/vit_base_patch32_clip_224.openai"
CLIP_B16 = "timm/vit_base_patch16_clip_224.openai"
SIGLIP2_B16 = "timm/ViT-B-16-SigLIP2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"

# A Hugging Face repository can change, so the presets' models are pinned to a commit.
REVISIONS = {
    SAM: "de431c4043854a71d8101e17995dfe596bf101a5",
    CLIP_B32: "a6f597a30f7b82c51704746581f9a4e41421e878",
    CLIP_B16: "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
    SIGLIP2_B16: "eee10eff6dd8cabae2d7f379d4e8cfcd352030aa",
    MINILM: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    BERT: "86b5e0934494bd15c9632b12f734a8a67f723594",
}

# Shards and runs identify a model by the SHA-256 of its weights.
CHECKSUMS = {
    SAM: "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
    CLIP_B32: "e6d1bd7789aa45192b3bf90570a789b478bae1b74ebcce7eddd908e83a2b7c31",
    CLIP_B16: "4b8699299b1e8997753c64b052ba32031449d5d853f55a039148560ee02b820f",
    SIGLIP2_B16: "d0a51069d2fa6c95b371b3bffd2a2c765c1815004798ee99f075290dbca73041",
    MINILM: "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db",
    BERT: "68d45e234eb4a928074dfd868cead0219ab85354cc53d20e772753c6bb9169d3",
}
PINNED_NAMES = {checksum: name for name, checksum in CHECKSUMS.items()}

# Hugging Face's cache does not verify a file when it is read, and a damaged tokenizer or config may still parse.
METADATA_CHECKSUMS = {
    (SAM, "config.json"): "860aff9751b139d83a4ad7df1e5535416fded533e0ead02625edbefcb9953cce",
    (CLIP_B32, "open_clip_config.json"): "409bfb6524e7a5b4134af37a641ed43eb4cc5cb5cd424fdd31dfd6ae9348bb91",
    (CLIP_B16, "open_clip_config.json"): "669252be0fcba8721be1746822b3bca08c16ef42f8ad264c3ef3a62b2e340225",
    (SIGLIP2_B16, "open_clip_config.json"): "d0b2ac6d4524cb95287138b9e5fa345211be7242e5da7eb55be894614be33987",
    (SIGLIP2_B16, "tokenizer.json"): "220c63d496e0c14e63eb656c91e0215e926202e4c74b1f089e09f1920d779b04",
    (SIGLIP2_B16, "tokenizer_config.json"): "513e778583a9ac0b74ae47784216f9d654d5132eee62d777597f5e842701323c",
    (MINILM, "config.json"): "953f9c0d463486b10a6871cc2fd59f223b2c70184f49815e7efbcab5d8908b41",
    (MINILM, "tokenizer.json"): "be50c3628f2bf5bb5e3a7f17b1f74611b2561a3a27eeab05e5aa30f411572037",
    (BERT, "config.json"): "7160e1553ad2ca51d8c1cb066be533db31826e12d173824c1bb0cb1a4f187d20",
    (BERT, "tokenizer.json"): "ce64fce797c24f68df90b40a3f74f579b336a493db14bd583fd520ea0d8c9a98",
}

# The files of a model. The weights file is the first.
SAM_FILES = ("model.safetensors", "config.json")
CLIP_FILES = ("open_clip_model.safetensors", "open_clip_config.json")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")  # for an encoder with a custom tokenizer
TEXT_FILES = (*SAM_FILES, "tokenizer.json")
METADATA_FILES = (SAM_FILES[1], CLIP_FILES[1], *TOKENIZER_FILES)

MAX_TIMEOUT_SECONDS = 24 * 3600  # A $HF_HUB_ETAG_TIMEOUT of 25 days or more overflows in huggingface_hub.


@dataclass(frozen=True)
class Weights:
    """The verified weights file of a pretrained model."""

    path: Path
    """Absolute path of the weights file. The model's other files are in the same directory."""
    sha256: str
    name: str
    """The name or path that the user specified."""


def find_weights(name: str, files: tuple[str, ...], download: bool = True) -> Weights:
    """Locate a model as `find_files` does and hash its weights. Raise `UserError` if a pinned checksum differs."""
    path = find_files(name, files, download)[0]
    checksum = hash_file(path)
    if name in CHECKSUMS and checksum != CHECKSUMS[name]:
        raise UserError(f"{path.resolve()} is not the pinned {name}. Delete that file and run `gsvln download`.")
    return Weights(path, checksum, name)


def find_files(name: str, files: tuple[str, ...], download: bool = True) -> list[Path]:
    """Locate the files of a model.

    Args:
        name: A checkpoint file, a model directory or a Hugging Face repository.
        files: Names of the required files.
        download: Whether to download files that are not in the Hugging Face cache.

    Returns:
        The absolute paths of `files`, or just that of `name` if it is a file.
    """
    local_path = Path(name).expanduser().absolute()
    if local_path.is_file():
        return [local_path]
    paths = [local_path / file if local_path.is_dir() else _fetch_verified_file(name, file, download) for file in files]
    for path in paths:
        if not path.is_file():
            raise UserError(f"{path} is missing. A directory for this model must contain {', '.join(files)}.")
    return paths


def hash_metadata_files(weights: Weights) -> dict[str, str]:
    """Return the SHA-256 of every config and tokenizer file that is beside `weights`, by file name."""
    paths = [weights.path.with_name(name) for name in METADATA_FILES]
    return {path.name: hash_file(path) for path in paths if path.is_file()}


def _fetch_verified_file(name: str, file: str, download: bool) -> Path:
    path = _fetch_file(name, file, download)
    expected_checksum = METADATA_CHECKSUMS.get((name, file))
    if expected_checksum and hash_file(path) != expected_checksum:
        raise UserError(
            f"{path.resolve()} is not the pinned {file} of {name}: its SHA-256 is not {expected_checksum}. "
            "Delete that file and run `gsvln download`."
        )
    return path


def _fetch_file(name: str, file: str, download: bool) -> Path:
    # huggingface_hub is slow to import, and `--help` imports this module.
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import XetDownloadError
    from huggingface_hub.utils import httpx

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    revision = REVISIONS.get(name)
    try:
        # Reading the cache first needs no network, and never updates a model implicitly.
        cached_path = try_to_load_from_cache(name, file, revision=revision)
        if isinstance(cached_path, str):
            return Path(cached_path).absolute()
        if not download:
            raise UserError(f"the model {name} is not on this machine. Run `gsvln download` with network access.")
        return Path(hf_hub_download(name, file, revision=revision)).absolute()
    except (OSError, ValueError, httpx.InvalidURL) as error:
        raise UserError(
            f"{name} is not a local path, and its {file} could not be downloaded ({type(error).__name__}). "
            "Check the name and the network, or download the model elsewhere and pass its path."
        ) from error
    except (httpx.HTTPError, XetDownloadError, RuntimeError) as error:  # hf_xet reports failures as RuntimeError.
        raise UserError(
            f"the download of {file} of {name} failed ({type(error).__name__}: {error}). Check the network and "
            "repeat the command, which keeps the finished files, or download the model elsewhere and pass its path."
        ) from error
