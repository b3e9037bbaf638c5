"""Model files on the Hugging Face hub. Nothing is fetched unless the user names such a file."""

import os
import re
from pathlib import Path

from .errors import InputError
from .files import expand_user
from .libraries import is_installed

PREFIX = "hf:/"  # a Path has lost the second slash
ADDRESS = re.compile(r"hf://?(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.*[^/])")


def is_on_hub(name: str | os.PathLike[str]) -> bool:
    return os.fspath(name).startswith(PREFIX)


def local_model(name: str | os.PathLike[str]) -> Path:
    """Return the path of a model.

    `hf://OWNER/REPO[@REVISION]/FILE` is downloaded into huggingface_hub's cache.
    """
    if not is_on_hub(name):
        return expand_user(name)
    address = "hf://" + os.fspath(name).removeprefix(PREFIX).removeprefix("/")
    if not (parts := ADDRESS.fullmatch(address)):
        raise InputError(f"{address}: does not name a file on the hub. Write it as hf://OWNER/REPO/FILE.")
    if not is_installed("huggingface_hub"):
        raise InputError(f"{address}: needs huggingface_hub. Run `pip install huggingface_hub`.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(parts["repo"], parts["file"], revision=parts["revision"]))
    except Exception as error:  # the errors of the hub and of its HTTP client share no narrower base
        raise InputError(f"{address}: {_explained(error)}.") from error


def _explained(error: Exception) -> str:
    from huggingface_hub import errors

    match error:
        case errors.LocalEntryNotFoundError():
            return (
                "is not in the cache, and the hub cannot be reached or HF_HUB_OFFLINE is set. "
                "Download it on a machine with a network, or give a local file"
            )
        case errors.GatedRepoError():
            return "the repository is gated. Accept its terms on the hub, and run `hf auth login`"
        case errors.RepositoryNotFoundError():
            return "there is no such repository, or it is private. Check its name, or run `hf auth login`"
        case errors.RevisionNotFoundError():
            return "the repository has no such revision. Check the branch, tag or commit after the @"
        case errors.EntryNotFoundError():
            return "the repository has no such file. Check its name"
    return f"cannot be downloaded ({' '.join(str(error).split())}). Check the address and the network"
