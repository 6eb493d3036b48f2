"""Files from the Hugging Face Hub. Those in its local cache are used without asking the network.

Its client retries for half a minute when offline, so one request without retries goes first.
"""

from pathlib import Path

_PATIENCE_SECONDS = 10


def cached_file(repository: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, name)
    return Path(found) if isinstance(found, str) else None


def bytes_to_fetch(repository: str, name: str) -> int | None:
    """0 if the file is at hand, and None if the repository has no such file."""
    if cached_file(repository, name):
        return 0
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    try:
        url = hf_hub_url(repository, name)
        return get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS).size or 0
    except errors.EntryNotFoundError:
        return None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise PermissionError(
                f"{constants.ENDPOINT} does not give out {repository} (HTTP {status}): check its "
                "spelling, and if it is private or gated, log in with `hf auth login`"
            ) from error
        raise ConnectionError(f"{constants.ENDPOINT} answers with HTTP {status}") from error
    except errors.OfflineModeIsEnabled as error:
        raise ConnectionError("HF_HUB_OFFLINE is set") from error
    except Exception as error:  # The client's versions use different HTTP libraries.
        raise ConnectionError(f"{constants.ENDPOINT} cannot be reached ({error})") from error


def fetch(repository: str, name: str) -> Path | None:
    """The file, downloaded if need be, or None if the repository has no such file."""
    from huggingface_hub import hf_hub_download

    if found := cached_file(repository, name):
        return found
    if bytes_to_fetch(repository, name) is None:
        return None
    return Path(hf_hub_download(repository, name))


def revision_file(cached: Path) -> Path:
    """What says which snapshot of a cached file's repository is the current one."""
    return cached.parents[2] / "refs" / "main"
