"""Writing a file whole or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
from pathlib import Path


def write_file(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    """Write beside `path` and then rename, so that a full disk leaves the old file and no part of the new."""
    target = Path(os.path.realpath(path))  # a link stays a link
    if overwrite and path.exists() and not _can_replace(target):
        path.write_bytes(content)
        return
    draft = target.with_name(f".calotype-{secrets.token_hex(8)}.part")
    try:
        draft.write_bytes(content)
        if not overwrite:
            path.touch(exist_ok=False)  # takes the name, also on file systems without hard links
        elif target.exists():
            _copy_access(target, draft)
        _replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(target: Path, draft: Path) -> None:
    status = target.stat()
    with contextlib.suppress(OSError):  # only root may give a file away
        os.chown(draft, status.st_uid, status.st_gid)
    shutil.copymode(target, draft)


def _replace(draft: Path, target: Path) -> None:
    try:
        draft.replace(target)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.EPERM):  # a mount point, or another user's file in a sticky folder
            raise
        shutil.copyfile(draft, target)


def _can_replace(target: Path) -> bool:
    """Not a pipe or a device, a file that is write-protected, or one in a folder that is."""
    return target.is_file() and os.access(target, os.W_OK) and os.access(target.parent, os.W_OK)
