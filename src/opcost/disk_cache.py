"""The cache on disk, which holds compiled code between processes.

An entry is one file, named for a hash of its key. It starts with a checksum of that name and its contents,
so a damaged, cut or renamed file counts as missing. A cache that can't be used only costs time.
"""

from __future__ import annotations

import hashlib
import logging
import os
import stat
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

MAX_BYTES = 128 * 10**6
_SUFFIX = ".opcost"  # No other file in the folder is ever read or deleted.
_CHECKSUM_BYTES = 32

log = logging.getLogger("opcost")
_room: dict[Path, int] = {}
"""How many more bytes this process may write to a folder before it has to measure that folder again."""


def folder() -> Path | None:
    """Return the cache's folder, or None if there is none or `OPCOST_CACHE` turns the cache off."""
    chosen = os.environ.get("OPCOST_CACHE", "")
    if chosen.lower() in ("off", "0"):
        return None
    if chosen:
        return Path(os.path.expanduser(chosen))
    try:
        return platformdirs.user_cache_path("opcost", False)
    except RuntimeError:  # A container's user may have no home.
        return None


@cache
def source_digest() -> str:
    """Return a hash of opcost's own source, for keys. A checkout changes under one version number."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        with suppress(OSError):  # An editor's lock file may be a link to nothing.
            digest.update(path.read_bytes())
    return digest.hexdigest()


source_digest()  # The files may change while the code that was loaded from them still runs.


def read(key: str) -> bytes | None:
    """Return the entry for a key, or None if there is none that can be trusted."""
    if (place := folder()) is None:
        return None
    path = place / _name(key)
    try:
        if not _is_usable(place):
            return None
        with path.open("rb") as file:
            stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(path.name, contents):
        return None
    with suppress(OSError):
        os.utime(path)  # The entries that were used longest ago are dropped first.
    return contents


def write(key: str, contents: bytes) -> None:
    """Store an entry, if the folder allows it. Other processes see all of it or none."""
    if (place := folder()) is None:
        return
    try:
        place.mkdir(0o755, parents=True, exist_ok=True)
        if _is_usable(place):
            _make_room(place, _CHECKSUM_BYTES + len(contents))
            _replace(place / _name(key), _checksum(_name(key), contents) + contents)
    except OSError as error:
        log.debug("nothing was cached in %s: %s", place, error)


def entries(place: Path) -> dict[Path, os.stat_result]:
    """Return each entry's file, with its size and times."""
    found = {}
    for path in place.glob(f"*{_SUFFIX}"):
        with suppress(FileNotFoundError):  # Another process may have dropped it.
            found[path] = path.lstat()
    return found


def _is_usable(place: Path) -> bool:
    """Return whether no other user can write to a folder. Entries are code, so no other is used."""
    if not (trusted := _is_private(place.stat())):
        _warn_once(place)
    return trusted


def _is_private(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # These fields mean nothing there.
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@cache
def _warn_once(place: Path) -> None:
    log.warning("the cache %s isn't used, as other users can write to it; set OPCOST_CACHE to another", place)


def _name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest() + _SUFFIX


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _replace(path: Path, stored: bytes) -> None:
    """Write a file under another name, and then move it into place."""
    descriptor, draft = tempfile.mkstemp(_SUFFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(stored)
        os.chmod(draft, 0o644)  # An image that root has built may be run as another user.
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _make_room(place: Path, size: int) -> None:
    """Drop the oldest entries if `size` more bytes might not fit. The folder is seldom measured."""
    allowance = MAX_BYTES // 16
    if _room.get(place, 0) < size:
        oldest_first = sorted(entries(place).items(), key=lambda item: item[1].st_mtime)
        excess = sum(status.st_size for _, status in oldest_first) + max(size, allowance) - MAX_BYTES
        for path, status in oldest_first:
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= status.st_size
        _room[place] = allowance
    _room[place] -= size
