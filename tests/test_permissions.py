"""What replaces an output is open to the same people, and to no others while it is made."""

import os
import stat
import struct
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from streampca import accumulate, fit, write
from streampca._locations.location import Folder

X = np.random.default_rng(0).normal(size=(6, 3))
MODEL, SCORES = fit(X), xr.DataArray(X, dims=("sample", "mode"), name="scores")
MAP = xr.DataArray(X, {"lat": np.arange(6.0), "lon": np.arange(3.0)})
WRITERS = {
    **{f"s.{x}": lambda path: write(SCORES, path, overwrite=True) for x in ("nc", "csv", "h5ad")},
    **{f"s.{x}": lambda path: write(MAP.chunk(2), path, overwrite=True) for x in ("zarr", "tif")},
    **{f"m.{x}": lambda path: MODEL.save(path, overwrite=True) for x in ("zarr", "nc")},
    "total": lambda path: accumulate(X).save(path, overwrite=True),
    "page.html": lambda path: Folder(".").put(path, b"<html>"),
}
ACL = "system.posix_acl_access"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def everything(name):
    return [Path(name), *Path(name).rglob("*")]


def permissions(name):
    return {
        path: (stat.filemode(path.stat().st_mode), path.stat().st_gid) for path in everything(name)
    }


def acl_for(user):
    """Linux's form of u::rwx, u:USER:r-x, g::---, m::r-x, o::---."""
    entries = [(1, 7, -1), (2, 5, user), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@pytest.mark.parametrize("name", WRITERS)
def test_mode_and_group_are_kept(name):
    group = 4711 if os.getuid() == 0 else os.getgroups()[-1] if os.getgroups() else -1
    WRITERS[name](name)
    assert Path(name).stat().st_mode & stat.S_IROTH
    for path in everything(name):
        os.chown(path, -1, group)
        path.chmod(0o2550 if path.is_dir() else 0o440)
    before, inode = permissions(name), Path(name).stat().st_ino
    WRITERS[name](name)
    assert permissions(name) == before and Path(name).stat().st_ino != inode
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize("name", ["s.zarr", "s.csv"])
def test_an_acl_is_kept_and_none_is_gained(name):
    WRITERS[name](name)
    try:
        os.setxattr(".", "system.posix_acl_default", acl_for(99))
    except (OSError, AttributeError):
        pytest.skip("needs POSIX ACLs")
    os.setxattr(name, ACL, acl_for(4711))
    WRITERS[name](name)
    assert os.getxattr(name, ACL) == acl_for(4711)
    assert not any(ACL in os.listxattr(path) for path in everything(name)[1:])


def test_a_group_that_cannot_be_kept_gives_its_rights_to_no_other(monkeypatch):
    def refuse(*_):
        raise PermissionError

    if os.getuid():
        pytest.skip("needs to give a file to a foreign group")
    write(SCORES, "s.csv")
    os.chown("s.csv", -1, 4711)
    Path("s.csv").chmod(0o660)
    monkeypatch.setattr(os, "chown", refuse)
    write(SCORES, "s.csv", overwrite=True)
    assert stat.filemode(Path("s.csv").stat().st_mode) == "-rw-------"


@pytest.mark.parametrize("name", ["s.zarr", "s.nc"])
def test_a_draft_is_closed_and_new_contents_follow_the_old(name):
    def look(block):
        seen.add(Path(f"{name}.partial").stat().st_mode & 0o077)
        return block

    write(SCORES, name)
    for path in everything(name):
        path.chmod(0o700 if path.is_dir() else 0o600)
    seen, lazy = set(), MAP.chunk(2)
    write(lazy.copy(data=lazy.data.map_blocks(look, meta=X)), name, overwrite=True)
    assert seen == {0}
    assert {mode for mode, _ in permissions(name).values()} <= {"drwx------", "-rw-------"}
