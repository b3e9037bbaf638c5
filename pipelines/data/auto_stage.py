"""`data.stage=auto`: decides from the file systems whether a node should copy a set, and where to."""

import os
import tempfile
from pathlib import Path

import psutil

# Not tmpfs, whose files count against a job's memory.
LOCAL_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "apfs"}


def scratch_for(data: Path) -> Path | None:
    """Return a temporary folder on this node's own disk, unless it has none or `data` is local already."""
    if file_system(data) in LOCAL_DISKS | {"tmpfs"}:
        return None
    folders = os.environ.get("SLURM_TMPDIR"), tempfile.gettempdir(), "/tmp"
    writable = (Path(folder) for folder in folders if folder and os.access(folder, os.W_OK))
    return next((folder for folder in writable if file_system(folder) in LOCAL_DISKS), None)


def file_system(path: Path) -> str:
    """Return the type of the file system that holds `path`, such as ext4 or nfs4."""
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = path.resolve()
    return next((types[folder] for folder in (real, *real.parents) if folder in types), "")
