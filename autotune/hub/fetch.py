"""Fetching `hf://OWNER/REPO/FILE.onnx` into the cache, with the weight files that it names."""

from __future__ import annotations

import os
import posixpath
import re
from contextlib import closing
from pathlib import Path

from autotune.builder.child.model_jobs import weight_files
from autotune.builder.client import Builder
from autotune.disk import cache_folder, scratch_folder
from autotune.errors import InputError
from autotune.measure.clock import Clock

_NAME = r"\w[\w.-]*"
_ADDRESS = re.compile(
    rf"hf:/+({_NAME}/{_NAME})(?:@({_NAME}))?/(?:(?:blob|resolve)/({_NAME})/)?(.+)"
)
_PARSE_LIMIT = 600.0


def fetch(address: str) -> Path:
    """Return the model's path. Files that are in the cache and unchanged are not fetched again."""
    match = _ADDRESS.fullmatch(address)
    if not match or not match[4].lower().endswith(".onnx") or ".." in match[4].split("/"):
        raise InputError(
            f"{address} names no model. Write hf://OWNER/REPO/FILE.onnx, or REPO@REVISION for a "
            "branch, tag or commit."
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
    return model


def _download(repo: str, revision: str, file: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        from huggingface_hub import errors, hf_hub_download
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
        return Path(hf_hub_download(repo, file, revision=revision, local_dir=folder))
    except Exception as error:  # noqa: BLE001 - its HTTP library, and so its errors, vary by version
        said = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        reason = next((text for kind, text in reasons.items() if isinstance(error, kind)), said)
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status and isinstance(error, errors.LocalEntryNotFoundError):
            reason = f"the hub answers with HTTP status {status}"
        raise InputError(f"Cannot fetch {file} from {repo}: {reason}.") from None
