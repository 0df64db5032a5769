"""Reading the JSON files that describe a model, from a folder or from the Hugging Face hub."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from opcost.errors import OpcostError
from opcost.loaders import limits
from opcost.loaders.packages import require

_CONFIGS = ("config.json", "model_index.json")


@dataclass(frozen=True)
class ConfigFile:
    """The parsed contents of one of a model's JSON files, and where it came from."""

    source: str  # A folder, or a repository on the hub.
    label: str  # The file, for messages.
    contents: dict[str, Any]

    def neighbour(self, name: str) -> ConfigFile | None:
        """Read another JSON file of the same model, or return None if there is no such file."""
        return _read(self.source, name)


def read_config(name: str) -> ConfigFile:
    """Read the config of a hub repository or a folder, or the JSON file whose path is ``name``."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() != ".json":
        raise OpcostError(f"{name} is no config; after hf:, name a folder, a .json file or a repository")
    files: tuple[str, ...]
    if path.is_file():
        source, files = str(path.parent), (path.name,)
    elif path.exists():
        source, files = str(path), _CONFIGS
    else:
        source, files = name, _CONFIGS
        require("transformers", "hf: models need")  # Installing transformers installs the hub's client.
    for file in files:
        if config := _read(source, file):
            return config
    if path.exists():
        raise OpcostError(f"the folder {source} has no config.json; name one that save_pretrained wrote")
    raise _not_found(source)


def _read(source: str, name: str) -> ConfigFile | None:
    """Read one JSON file from a folder or a hub repository, or return None if it isn't there."""
    path = Path(source, name) if Path(source).is_dir() else _download(source, name)
    if path is None or not path.is_file():
        return None
    label = str(Path(source, name))
    limits.check_size(path.stat().st_size, limits.CONFIG_BYTES, label)
    try:
        contents = limits.read_json(path.read_bytes(), label)
    except (OSError, ValueError) as error:
        raise OpcostError(f"can't use {label} ({error}); mend that file") from error
    if not isinstance(contents, dict):
        raise OpcostError(f"can't use {label}, which holds no JSON object; mend that file")
    return ConfigFile(source, label, contents)


def _download(repository: str, name: str) -> Path | None:
    """Fetch one file from the hub or its cache, or return None if the file isn't there."""
    hub, errors = import_module("huggingface_hub"), import_module("huggingface_hub.errors")
    try:
        return Path(hub.hf_hub_download(repository, name))
    except errors.GatedRepoError as error:
        raise OpcostError(
            f"{repository} is gated; ask for access on the hub, then run: hf auth login"
        ) from error
    except errors.EntryNotFoundError:  # Or there is no connection, and the file isn't in the cache.
        return None
    except (OSError, ValueError) as error:
        raise _not_found(repository) from error


def _not_found(source: str) -> OpcostError:
    return OpcostError(
        f"found no folder {source!r} and got no such model from the Hugging Face hub; "
        "check the spelling and the connection, or run `hf auth login` for a private one"
    )
