"""A model's files: a folder, or one commit of a repository on the Hugging Face hub.

The hub is asked once which commit a revision is. Every file then comes from that commit, and the
libraries read the cache's folder, so that none of them asks again or waits for an absent network.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

from bicam.errors import BicamError, first_line
from bicam.files import read_json

_DAY = 24 * 60 * 60
CONFIG = "config.json"
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@final
@dataclass(frozen=True)
class Files:
    """`trouble` says why nothing can be added to what the cache holds of `repository`."""

    folder: Path
    repository: str | None = None
    trouble: str | None = None

    def __str__(self) -> str:
        return self.repository or str(self.folder)

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.repository else None

    def fetch(self, *names: str) -> Path | None:
        """One of these alternatives: the first that is here, or else the first to be downloaded."""
        for name in names:
            if (self.folder / name).is_file():
                return self.folder / name
        if self.repository is None or self.trouble:
            return None
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        for name in names:
            if try_to_load_from_cache(self.repository, name, revision=self.commit) is not None:
                continue  # The cache remembers that the commit has no such file.
            try:
                return Path(hf_hub_download(self.repository, name, revision=self.commit))
            except Exception as error:
                if not _is_not_found(error):
                    raise BicamError(_cause(self.repository, self.commit, error)) from error
        return None

    def fetch_all(self, names: Iterable[str]) -> list[Path]:
        """Each of these that the model has."""
        return [path for name in names if (path := self.fetch(name))]

    def require(self, *names: str) -> Path:
        if path := self.fetch(*names):
            return path
        raise BicamError(self.trouble or f"{self} has no {' or '.join(names)}")

    def read(self, name: str) -> Any:
        return read_json(self.require(name))

    def weights(self) -> list[Path]:
        """The file that `save_pretrained` wrote, or its shards."""
        path = self.require(*WEIGHTS)
        if path.suffix != ".json":
            return [path]
        shards = set(self.read(path.name)["weight_map"].values())
        return [self.require(shard) for shard in sorted(shards)]


def cached(repository: str, revision: str | None, *names: str) -> Path | None:
    """The cache's folder for the commit that a revision last was, if it holds one of `names`."""
    from huggingface_hub import errors, try_to_load_from_cache

    for name in names:
        with suppress(errors.HFValidationError):
            if isinstance(path := try_to_load_from_cache(repository, name, revision=revision), str):
                return Path(path).parent
    return None


def resolve(repository: str, revision: str | None, *names: str) -> Files:
    """The commit that a revision is today. It must have one of `names`.

    As in `hf_hub_download`, the cache stands in for a hub that cannot be reached or that refuses.
    """
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    # Some mirrors advise a timeout of decades, and the hub's client overflows on it.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _DAY)
    folder = cached(repository, revision, *names)
    for name in names:
        try:
            # One try, where a download would go on trying for a minute.
            url = hf_hub_url(repository, name, revision=revision)
            commit = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash
        except errors.RemoteEntryNotFoundError:
            continue
        except Exception as error:
            if _is_not_found(error) and name != names[-1]:
                continue
            cause = _cause(repository, revision, error)
            if folder is None or isinstance(error, errors.RevisionNotFoundError):
                raise BicamError(cause) from error
            return Files(folder, repository, trouble=cause)
        if folder is None or folder.name != commit:
            folder = Path(hf_hub_download(repository, name, revision=revision)).parent
        return Files(folder, repository)
    raise BicamError(f"{repository} has no {' or '.join(names)}")


def _is_not_found(error: Exception) -> bool:
    """Any 404. A mirror's lacks the hub's error code, and a download reports it as its cause."""
    responses = (getattr(part, "response", None) for part in (error, error.__cause__))
    return any(getattr(response, "status_code", None) == 404 for response in responses)


def _cause(repository: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors

    wanted = f"{repository} at revision {revision}" if revision else repository
    log_in = "log in with `hf auth login`"
    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated: ask for access on its Hugging Face page, and {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision!r}"
    unknown = errors.RepositoryNotFoundError | errors.HFValidationError
    if isinstance(error, unknown) or _is_not_found(error):
        return (
            f"{wanted} is not a local folder, and Hugging Face has no such model: "
            f"if it is private, {log_in}"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"files of {wanted} are not in the cache, and HF_HUB_OFFLINE is set"
    failure = "refused" if isinstance(error, errors.HfHubHTTPError) else "cannot be reached"
    return (
        f"files of {wanted} are not in the cache, and Hugging Face {failure}: {first_line(error)}"
    )
