"""A path that a long piece of work will be written to: checked before the work, and written as `open` would."""

import errno
import os
import shutil
import tempfile
import uuid
from pathlib import Path


def checked(path: str | os.PathLike[str]) -> Path:
    """Where the path leads, even if the work changes the current folder. Raises the OSError that writing would.

    Missing folders are made, and an existing file is left as it is.
    """
    name = os.path.expanduser(path)
    given = Path(name)
    if given.is_dir() or not os.path.basename(name):
        raise _error(errno.EISDIR, name)
    if given.is_socket():
        raise _error(errno.ENXIO, name)
    found = given.absolute() if is_stream(given) else Path(os.path.realpath(given))
    try:
        found.stat()
    except FileNotFoundError:
        _check_folder(found.parent, name)
    else:
        if not os.access(found, os.W_OK):  # to open a pipe and close it again would end its reader
            raise _error(errno.EACCES, name)
    return found


def is_stream(path: Path) -> bool:
    """A pipe or a device, where a second write would follow the first and not replace it."""
    return path.exists() and not path.is_file()


def write(path: Path, content: bytes) -> None:
    """Atomically where that changes nothing else, so that neither a reader nor a crash finds half a file."""
    path = checked(path)
    if path.exists() and not _is_replaceable(path):
        path.write_bytes(content)
        return
    draft = path.with_name(f".attnhub-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as stream:  # tempfile would ignore the umask
            if path.exists():
                shutil.copymode(path, draft)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _check_folder(folder: Path, name: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _error(error.errno or errno.EACCES, name) from None


def _is_replaceable(path: Path) -> bool:
    """A new file would lose the old one's other names, owner and group, and cannot take a mounted file's place."""
    if is_stream(path) or not os.access(path.parent, os.W_OK):
        return False
    with tempfile.TemporaryFile(dir=path.parent) as probe:
        old, new = path.stat(), os.fstat(probe.fileno())
    return old.st_nlink == 1 and (old.st_uid, old.st_gid, old.st_dev) == (new.st_uid, new.st_gid, new.st_dev)


def _error(number: int, name: str) -> OSError:
    return OSError(number, os.strerror(number), name)
