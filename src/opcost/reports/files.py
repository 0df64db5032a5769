"""Reading and writing the files of reports and devices."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import TypeVar

from opcost.errors import ReportError

_Renderer = TypeVar("_Renderer")


def read(path: str | os.PathLike[str]) -> bytes:
    """Read a whole file, or raise `ReportError`."""
    try:
        return expanded(path).read_bytes()
    except OSError as error:
        raise ReportError(f"can't read {path}: {error.strerror}; check the path") from error


def asset(name: str) -> str:
    """Read a text file that ships in the package's `assets` folder."""
    return (resources.files("opcost.reports") / "assets" / name).read_text("utf-8")


def format_of(path: str | os.PathLike[str], formats: Mapping[str, _Renderer]) -> _Renderer:
    """Return the renderer that ``formats`` has for a path's suffix."""
    suffix = Path(path).suffix.lower()
    if suffix not in formats:
        raise ReportError(f"can't tell a format from the name {path}; end it in {', '.join(formats)}")
    return formats[suffix]


def write(path: str | os.PathLike[str], text: str) -> None:
    """Write a file whole, or not at all."""
    if os.fspath(path).endswith(("/", os.sep)):  # `Path` would drop the slash, and a file would get the name.
        raise ReportError(f"can't write {path}: it is a folder; name a file")
    target, data = expanded(path), text.encode("utf-8", "backslashreplace")
    check_writable(target)
    try:
        _replace(target, data)
    except OSError as error:
        raise ReportError(f"can't write {path}: {error.strerror or error}") from error


def expanded(path: str | os.PathLike[str]) -> Path:
    """Replace a leading ``~`` with the home folder. As in a shell, one that names no user stays as it is."""
    if "\0" in os.fspath(path):
        raise ReportError(f"{os.fspath(path)!r} can't be a file's name: it holds a NUL character")
    return Path(os.path.expanduser(path))


def check_writable(path: Path) -> None:
    """Raise if a path is a folder or lies in none, so that a command can fail before its long work."""
    try:
        is_folder, has_folder = path.is_dir(), path.parent.is_dir()
    except OSError as error:  # The name is too long, or a folder above it can't be searched.
        raise ReportError(f"can't write {path}: {error.strerror or error}") from error
    if is_folder:
        raise ReportError(f"can't write {path}: it is a folder; name a file")
    if not has_folder:
        raise ReportError(f"can't write {path}: there is no folder {path.parent}; create it first")


def _replace(path: Path, data: bytes) -> None:
    """Write beside the file and rename over it, so that it is never half written."""
    if path.exists() and not path.is_file():  # A pipe or a device, such as /dev/stdout.
        path.write_bytes(data)
        return
    path = path.resolve()  # A link stays a link.
    draft = path.with_name(f".opcost-{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
