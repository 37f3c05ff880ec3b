"""Fetches the model files that users name as hf://owner/name[@revision][/file]. It needs no torch."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from ._files import PathLike

if TYPE_CHECKING:
    from huggingface_hub import HfUri

# Only files that are read as data are fetched. Python files, engines and AOTInductor packages hold code.
CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".pkl", ".safetensors")
_ONNX_SUFFIXES = (".onnx",)
_SCHEME = re.compile(r"hf://?", re.IGNORECASE)  # Path() turns the two slashes into one
_CACHED_FILE = re.compile(
    r"/(?P<type>models|datasets|spaces)--(?P<owner>[^/]+)--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/(?P<file>.+)"
)
_MAX_LISTED_FILES = 20


def is_hub_address(path: PathLike) -> bool:
    """Tells whether this names something on the Hugging Face Hub, and no local file."""
    return _SCHEME.match(os.fspath(path)) is not None and not os.path.lexists(path)


def local_onnx(path: PathLike) -> Path:
    """Returns the path of an exported model. For an hf:// address that is its ONNX file, in the Hub's cache."""
    return _fetch(path, "ONNX file", _ONNX_SUFFIXES) if is_hub_address(path) else Path(path)


def local_checkpoint(path: PathLike) -> Path:
    """Returns the path of a checkpoint or of weights. For an hf:// address that is a file in the Hub's cache."""
    return _fetch(path, "checkpoint", CHECKPOINT_SUFFIXES) if is_hub_address(path) else Path(path)


def on_this_machine(path: Path) -> Path:
    """Returns `path`. If it is an ONNX file in another machine's Hub cache, that commit's file is fetched here."""
    match = _CACHED_FILE.search(path.as_posix())
    if match is None or path.exists():
        return path
    return local_onnx(f"hf://{match['type']}/{match['owner']}/{match['name']}@{match['commit']}/{match['file']}")


def _fetch(path: PathLike, kind: str, suffixes: Sequence[str]) -> Path:
    address = _SCHEME.sub("hf://", os.fspath(path), count=1).rstrip("/")
    try:
        import huggingface_hub as hub
        from huggingface_hub import errors
    except ImportError as error:
        raise ImportError(f"{address} needs huggingface_hub. Run pip install huggingface_hub") from error
    try:
        uri = hub.parse_hf_uri(address)
    except ValueError as error:
        raise ValueError(f"{address} is not hf://owner/name, with an optional @revision and /file. {error}") from error
    if uri.type in ("bucket", "kernel"):
        raise ValueError(f"{address} is a {uri.type}. Give a model's repository, as hf://owner/name")
    if uri.path_in_repo and not _has_suffix(uri.path_in_repo, suffixes):
        raise ValueError(
            f"{address} is no {kind}, whose name ends in {' or '.join(suffixes)}. Nothing else is fetched here, since "
            "it may be code. If you trust the file, download it and give its path"
        )
    try:
        name = uri.path_in_repo or _only_candidate(_list_files(uri), address, kind, suffixes)
        return Path(hub.hf_hub_download(uri.id, name, repo_type=uri.type, revision=uri.revision))
    except errors.GatedRepoError as error:
        raise PermissionError(f"{address} is gated. Ask for access on its page, and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(f"there is no repository {uri.id}. If it is private, set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"the repository {uri.id} has no revision {uri.revision}") from error
    except errors.LocalEntryNotFoundError as error:
        raise ConnectionError(f"the Hub cannot be reached, and {address} is not in its cache") from error
    except errors.EntryNotFoundError as error:
        raise FileNotFoundError(f"there is no file {address}") from error
    except (errors.HTTPError, errors.OfflineModeIsEnabled) as error:
        raise ConnectionError(f"cannot fetch {address}: {error}") from error


def _list_files(uri: "HfUri") -> list[str]:
    """Returns the names of a repository's files or, if the Hub cannot be reached, of those in the cache."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        info = hub.HfApi().repo_info(
            uri.id, repo_type=uri.type, revision=uri.revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT
        )
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except (errors.HTTPError, errors.OfflineModeIsEnabled):
        # With no patterns allowed, a snapshot of which only some files were fetched counts as complete.
        folder = hub.snapshot_download(
            uri.id, repo_type=uri.type, revision=uri.revision, local_files_only=True, allow_patterns=[]
        )
        return [file.relative_to(folder).as_posix() for file in Path(folder).rglob("*") if file.is_file()]
    assert not isinstance(info, hub.KernelInfo)  # `_fetch` has refused those
    return [file.rfilename for file in info.siblings or ()]


def _only_candidate(names: Sequence[str], address: str, kind: str, suffixes: Sequence[str]) -> str:
    candidates = sorted(name for name in names if _has_suffix(name, suffixes))
    if not candidates:
        found = ", ".join(sorted(names)[:_MAX_LISTED_FILES]) or "none"
        raise FileNotFoundError(f"found no {kind} in {address}. The files found are: {found}")
    if len(candidates) > 1:
        choices = [f"{address}/{name}" for name in candidates[:_MAX_LISTED_FILES]]
        raise ValueError("\n".join([f"{address} has {len(candidates)} {kind}s. Name one:", *choices]))
    return candidates[0]


def _has_suffix(name: str, suffixes: Sequence[str]) -> bool:
    return PurePosixPath(name).suffix.lower() in suffixes
