"""A checkpoint on disk: `torch.save`'s zip archive of the user's dict, written atomically.

Each rank's own state is one more record in the archive, and itself a `torch.save` file.
`torch.load` passes over these, so the dict has no reserved key.
"""

import glob
import io
import os
import socket
import time
import uuid
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch

_RECORDS = "archive/per_rank/"  # torch names the folder "archive" when it is given an open file
_SCRAP_AGE = 3600  # seconds after which an unfinished file counts as abandoned, without proof


def write(path: Path, content: dict[str, Any], records: list[memoryview]) -> None:
    try:
        _write(Path(os.path.realpath(path)), content, records)
    except (OSError, RuntimeError) as error:  # torch wraps a failed write
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or cause
        raise OSError(
            getattr(cause, "errno", None), f"can't save the checkpoint: {reason}", str(path)
        ) from error


def _write(target: Path, content: dict[str, Any], records: list[memoryview]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    this_host = f".{target.name}.{zlib.crc32(socket.gethostname().encode()):08x}-"
    for scrap in target.parent.glob(f".{glob.escape(target.name)}.*-{'?' * 32}.partial"):
        with suppress(OSError):
            if _is_abandoned(scrap, scrap.name.startswith(this_host)):
                scrap.unlink()
    partial = target.with_name(f"{this_host}{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "w+b") as file:
            locked = _lock(file)
            torch.save(content, file)
            if records:
                with zipfile.ZipFile(file, "a") as archive:
                    for rank, record in enumerate(records):
                        archive.writestr(f"{_RECORDS}{rank}.pt", record)
            file.flush()
            os.fsync(file.fileno())
            if not locked:
                file.close()  # Windows can't rename an open file
            os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _lock(file: IO[bytes]) -> bool:
    """False where there are no locks. Raises `BlockingIOError` if another writer has it."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except (ImportError, OSError):
        return False
    return True


def _is_abandoned(scrap: Path, from_this_host: bool) -> bool:
    """A writer holds a lock from before its first byte. Another host's lock may not show here."""
    status = scrap.stat()
    old = time.time() - status.st_mtime > _SCRAP_AGE
    if not (from_this_host and status.st_size):
        return old
    with open(scrap, "r+b") as file:
        return _lock(file) or old


def exists(path: Path) -> bool:
    try:
        path.lstat()
    except FileNotFoundError:  # any other failure must not look like a fresh start
        return False
    return True


def read(path: Path, with_records: bool) -> tuple[dict[str, Any], list[Any]]:
    records = []
    with open(path, "rb") as file:  # once, since a save may replace it meanwhile
        if file.read(2) == b"PK":
            with zipfile.ZipFile(file) as archive:  # torch.load checks no checksums
                has_checksums = all(e.CRC or not e.file_size for e in archive.infolist())
                if has_checksums and (bad := archive.testzip()):
                    raise ValueError(f"its record {bad} is corrupt")
                names = [n for n in archive.namelist() if with_records and n.startswith(_RECORDS)]
                records = [_load(io.BytesIO(archive.read(name))) for name in names]
        file.seek(0)
        return _load(file), records


def _load(file: IO[bytes]) -> dict[str, Any]:
    saved = torch.load(file, map_location="cpu", weights_only=True)
    if not isinstance(saved, dict):
        raise ValueError(f"it holds a {type(saved).__name__}, not a dict")
    return saved
