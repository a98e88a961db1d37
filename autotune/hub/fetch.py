"""Fetching from the hub into the cache: an ONNX file with its weights, or a model to export."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import ModuleType

from autotune.builder.child.model_jobs import weight_files
from autotune.builder.client import Builder
from autotune.disk import cache_folder, scratch_folder
from autotune.errors import InputError
from autotune.hub.layout import SIDE_FILES
from autotune.hub.tasks import CONFIG
from autotune.measure.clock import Clock

_NAME = r"\w[\w.-]*"
_ADDRESS = re.compile(
    rf"hf:/+({_NAME}/{_NAME})(?:@({_NAME}))?/(?:(?:blob|resolve)/({_NAME})/)?(.+)"
)
_REPOSITORY = re.compile(rf"hf:/+({_NAME}/{_NAME})(?:@({_NAME}))?/?")
_PARSE_LIMIT = 600.0


def is_repository(address: str) -> bool:
    """Tell whether an address names a whole repository, not a file in one."""
    return bool(_REPOSITORY.fullmatch(address))


def fetch_repository(address: str, *, code: bool) -> Path:
    """Return a folder with a model's config, preprocessor and weights, and its `code` if asked."""
    match = _REPOSITORY.fullmatch(address)
    assert match is not None
    repo, revision = match[1], match[2] or "main"
    _download(repo, revision, CONFIG)
    folder = _download_all(repo, revision, *SIDE_FILES, "model*.safetensors*", *["*.py"] * code)
    if not any(folder.glob("model*.safetensors")):
        _download_all(repo, revision, "pytorch_model*.bin*")
    return folder


def fetch(address: str, *, side_files: bool = False) -> Path:
    """Return the model's path. Files that are in the cache and unchanged are not fetched again."""
    match = _ADDRESS.fullmatch(address)
    if not match or not match[4].lower().endswith(".onnx") or ".." in match[4].split("/"):
        raise InputError(
            f"{address} names no model. Write hf://OWNER/REPO/FILE.onnx, or REPO@REVISION for a "
            "branch, tag or commit. To export a model that is not ONNX: autotune tune "
            "hf://OWNER/REPO --samples texts.txt"
        )
    repo, revision, file = match[1], match[2] or match[3] or "main", match[4]
    model = _download(repo, revision, file)
    with (
        scratch_folder() as folder,
        closing(Builder(folder, Clock())) as child,
    ):
        names = child.run(_PARSE_LIMIT, weight_files, model)
    for name in names:
        _download(repo, revision, posixpath.normpath(posixpath.join(file, "..", name)))
    if side_files:
        _download_all(repo, revision, *SIDE_FILES)
    return model


def _download(repo: str, revision: str, file: str) -> Path:
    with _client(repo, revision, file) as (hub, folder):
        return Path(hub.hf_hub_download(repo, file, revision=revision, local_dir=folder))


def _download_all(repo: str, revision: str, *patterns: str) -> Path:
    with _client(repo, revision, "the files") as (hub, folder):
        hub.snapshot_download(repo, revision=revision, local_dir=folder, allow_patterns=[*patterns])
        return folder


@contextmanager
def _client(repo: str, revision: str, file: str) -> Iterator[tuple[ModuleType, Path]]:
    """Yield the hub's client and the repository's folder, and explain what goes wrong."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        import huggingface_hub
        from huggingface_hub import errors
    except ImportError:
        raise InputError('hf:// needs a client: pip install "onnx-autotune[hub]"') from None
    # Plain files in a folder of our own: older runtimes refuse the links of the client's cache.
    folder = cache_folder() / "hub" / repo / revision
    reasons = {
        errors.GatedRepoError: "the repository is gated. Accept its terms, and set HF_TOKEN",
        errors.RepositoryNotFoundError: "there is no such repository. A private one needs HF_TOKEN",
        errors.RevisionNotFoundError: f"it has no revision '{revision}'",
        errors.LocalEntryNotFoundError: "the hub cannot be reached",
        errors.EntryNotFoundError: "the repository has no such file",
    }
    try:
        yield huggingface_hub, folder
    except Exception as error:  # noqa: BLE001 - its HTTP library, and so its errors, vary by version
        said = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        reason = next((text for kind, text in reasons.items() if isinstance(error, kind)), said)
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status and isinstance(error, errors.LocalEntryNotFoundError):
            reason = f"the hub answers with HTTP status {status}"
        raise InputError(f"Cannot fetch {file} from {repo}: {reason}.") from None
