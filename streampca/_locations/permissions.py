"""Give a file or folder the permissions of the one that it replaces."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_POSIX_ACL = "system.posix_acl_access"
_ACLS = (_POSIX_ACL, "system.posix_acl_default", "system.nfs4_acl")


def copy_permissions(old: Path, new: Path) -> None:
    """Copy the mode, group and ACLs, and the owner where that is allowed."""
    status, acls = old.stat(), _acls(old)
    mode = stat.S_IMODE(status.st_mode)
    if stat.S_ISDIR(status.st_mode) and not new.is_dir():
        mode, acls = mode & 0o666, {k: x for k, x in acls.items() if k == _POSIX_ACL}
    if not _take_group(new, status.st_gid):
        # The group's rights would go to another group, which gets no more than anyone does.
        mode &= ~0o070 | (mode & 0o007) << 3
    for name in _acls(new).keys() - acls.keys():  # These were inherited from the folder above.
        with suppress(OSError):
            os.removexattr(new, name)
    for name, acl in acls.items():
        try:
            os.setxattr(new, name, acl)
        except OSError:  # Under an ACL the group's bits are only a limit, and not its rights.
            mode &= ~0o070
    _chmod(new, mode)
    if new.stat().st_uid != status.st_uid:
        with suppress(OSError):
            os.chown(new, status.st_uid, -1)


def copy_permissions_inside(old: Path, new: Path, typical: Path) -> None:
    """What has no namesake follows its folder, or if it is a file the `typical` one."""
    for path in new.iterdir():
        namesake = old / path.name
        if path.is_dir():
            copy_permissions_inside(namesake, path, typical)
            copy_permissions(next(x for x in (namesake, *namesake.parents) if x.is_dir()), path)
        else:
            copy_permissions(namesake if namesake.is_file() else typical, path)


def close_to_others(folder: Path, *olds: Path) -> None:
    """Let nobody into a folder but its owner, and a group that may rewrite all of `olds`."""
    statuses = [old.stat() for old in olds]
    is_shared = (
        all(x.st_mode & 0o060 == 0o060 and x.st_gid == statuses[0].st_gid for x in statuses)
        and not any(_POSIX_ACL in _acls(path) for path in (folder, *olds))
        and _take_group(folder, statuses[0].st_gid)
    )
    _chmod(folder, 0o2770 if is_shared else 0o700)


def make_writable(path: Path) -> None:
    if not path.is_symlink():
        _chmod(path, stat.S_IMODE(path.stat().st_mode) | stat.S_IWUSR)


def _take_group(path: Path, group: int) -> bool:
    if path.stat().st_gid != group:  # On Windows, which has no chown, it is always 0.
        with suppress(OSError):
            os.chown(path, -1, group)
    return path.stat().st_gid == group


def _chmod(path: Path, mode: int) -> None:
    with suppress(OSError):  # Some file systems have one mode for all their files.
        path.chmod(mode)


def _acls(path: Path) -> dict[str, bytes]:
    with suppress(OSError, AttributeError):  # Only Linux has these calls.
        return {name: os.getxattr(path, name) for name in os.listxattr(path) if name in _ACLS}
    return {}
