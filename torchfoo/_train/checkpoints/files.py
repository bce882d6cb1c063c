"""This module replaces a file atomically, so that there is a whole one at every moment."""

import glob
import os
import shutil
import socket
import sys
import threading
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

_SLOW_DELETE_BYTES = 16 << 20  # bytes
_ABANDONED_AFTER = 3600  # seconds, for an unfinished file whose lock can't be checked


def exists(path: Path) -> bool:
    """Return whether the path exists, and raise if that can't be found out."""
    try:
        path.lstat()
    except FileNotFoundError:  # any other failure must not look like a fresh start
        return False
    return True


@contextmanager
def replacing(target: Path, keep: int) -> Iterator[IO[bytes]]:
    """Yield a hidden file, which becomes `target` if the block succeeds.

    Counting that file, `keep` versions of `target` stay.
    """
    if target.exists() and not target.is_file():
        raise OSError("it is a folder or a device, and a checkpoint is one file")
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target)
    with _hidden_name(target) as first_name, _hidden_name(target) as partial:
        first_name.touch(exist_ok=False)
        _copy_permissions(target, first_name)
        _check_renaming(first_name, partial)
        with open(partial, "wb") as file:
            is_locked = _lock(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if not is_locked:
                file.close()  # Windows can't rename an open file
            if keep > 1 and target.exists():
                _keep_older(target, keep)
            with _freeing_later(target):
                os.replace(partial, target)


@contextmanager
def _freeing_later(old: Path) -> Iterator[None]:
    """Hold a large file open while it is replaced, so that a thread waits for its deletion."""
    held = None
    with suppress(OSError):
        if sys.platform != "win32" and old.stat().st_size > _SLOW_DELETE_BYTES:
            held = os.open(old, os.O_RDONLY)
    try:
        yield
    finally:
        if held is not None:
            with suppress(RuntimeError):  # Python is exiting, which closes it too
                threading.Thread(target=os.close, args=(held,), daemon=True).start()


def _own_prefix(target: Path) -> str:
    host = zlib.crc32(socket.gethostname().encode())
    return f".{target.name}.{host:08x}-"


@contextmanager
def _hidden_name(target: Path) -> Iterator[Path]:
    path = target.with_name(f"{_own_prefix(target)}{uuid.uuid4().hex}.partial")
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    """Copy a file's mode and group to the new one.

    This comes before the first byte is written, so that a private checkpoint is private throughout.
    """
    with suppress(OSError):  # there is no old file, or the file system has no permissions
        new.chmod(old.stat().st_mode & 0o777 | 0o200)
        if hasattr(os, "chown"):
            os.chown(new, -1, old.stat().st_gid)


def _check_renaming(old: Path, new: Path) -> None:
    try:
        os.replace(old, new)
    except OSError as error:
        raise OSError(
            error.errno,
            f"its file system can't rename files ({error.strerror}), as some mounts of object "
            "storage can't, so a checkpoint there couldn't be kept whole. Save to a disk, and copy "
            "the file from there",
        ) from error


def _keep_older(target: Path, keep: int) -> None:
    """Rotate the older versions, and hard-link `target` as the newest of them."""
    older = [target.with_stem(f"{target.stem}.{age}") for age in range(1, keep)]
    if older[0].exists() and older[0].samefile(target):
        return  # a writer got this far, and was killed
    with _hidden_name(target) as duplicate:
        try:
            os.link(target, duplicate)
        except OSError:  # the file system has no hard links
            shutil.copy2(target, duplicate)
        # A killed writer may have left a gap, and then the files behind that have moved already.
        gaps = (index for index, path in enumerate(older) if not path.exists())
        last = next(gaps, len(older) - 1)
        for index in range(last, 0, -1):
            os.replace(older[index - 1], older[index])
        os.replace(duplicate, older[0])


def _remove_abandoned(target: Path) -> None:
    for partial in target.parent.glob(f".{glob.escape(target.name)}.*-{'?' * 32}.partial"):
        with suppress(OSError):
            if _is_abandoned(partial, partial.name.startswith(_own_prefix(target))):
                partial.unlink()


def _lock(file: IO[bytes]) -> bool:
    """Lock the file, and return `False` where there are no locks.

    This raises `BlockingIOError` if another writer has the lock.
    """
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _is_abandoned(partial: Path, is_from_this_host: bool) -> bool:
    """Return whether the writer of this unfinished file is gone.

    A writer holds a lock from before its first byte. Another host's lock may not show here.
    """
    status = partial.stat()
    is_old = time.time() - status.st_mtime > _ABANDONED_AFTER
    if not (is_from_this_host and status.st_size):
        return is_old
    with open(partial, "r+b") as file:
        return _lock(file) or is_old
