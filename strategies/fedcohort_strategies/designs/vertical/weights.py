"""The pretrained weights of the encoder. Only `download` uses the network."""

import hashlib
import os
from pathlib import Path

from fedcohort_core import files
from fedcohort_core.errors import FedcohortError, InputError

VARIABLE = "FEDCOHORT_WEIGHTS"
FILE = "model.safetensors"
REPOSITORY = "timm/resnet18.a1_in1k"
_SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"


def folder() -> Path:
    """The folder for the weights: the one that the environment names, or else the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get(VARIABLE) or cache / "fedcohort" / "resnet18")


def path() -> Path:
    """The file of the weights. Raises InputError, with how to get it, if it is not there."""
    file = folder() / FILE
    if not file.is_file():
        raise InputError(
            f"The encoder's weights are not in {folder()}. Run `fedcohort download resnet18`, or "
            f"give --weights a folder that holds the {FILE} of {REPOSITORY}."
        )
    return file


def download(out: Path) -> None:
    """Fetch the weights from the Hugging Face Hub into a folder, if their hash is the known one."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError("Downloading needs the extra, as in: pip install '.[vertical]'") from None
    try:
        data = Path(hf_hub_download(REPOSITORY, FILE)).read_bytes()
    except OSError as error:
        raise FedcohortError(f"Cannot download {REPOSITORY}: {error}") from None
    if hashlib.sha256(data).hexdigest() != _SHA256:
        raise FedcohortError(f"The hub's {REPOSITORY} is not the file that this release knows.")
    out.mkdir(parents=True, exist_ok=True)
    files.write(out / FILE, data)
