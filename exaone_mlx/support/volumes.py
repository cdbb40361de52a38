"""What macOS does to a disk unasked: it keeps purgeable files there, syncs folders to iCloud, and backs them up."""

import shutil
import subprocess
from pathlib import Path

# The Finder's figure, which only Foundation gives.
AVAILABLE_CAPACITY = """
ObjC.import("Foundation")
function run([path]) {
    const key = "NSURLVolumeAvailableCapacityForImportantUsageKey"
    const values = $.NSURL.fileURLWithPath(path).resourceValuesForKeysError([key], null)
    return `${ObjC.deepUnwrap(values)[key]}`
}
"""


def available_bytes(folder: Path) -> int:
    """With what macOS would purge to make room, such as local snapshots and its copies of iCloud's files.

    `folder` need not exist yet.
    """
    folder = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    answer = _run_mac_tool("osascript", "-l", "JavaScript", "-e", AVAILABLE_CAPACITY, folder.resolve())
    with_purgeable = int(answer) if answer.isdigit() else 0  # only APFS has the figure
    return max(shutil.disk_usage(folder).free, with_purgeable)


def exclude_from_sync(folder: Path) -> None:
    """iCloud Drive would upload a model in Documents, and might then remove this Mac's copy of its files."""
    _run_mac_tool("xattr", "-w", "com.apple.fileprovider.ignore#P", "1", folder.resolve())


def exclude_from_backups(folder: Path) -> None:
    """Sets the attribute that `tmutil addexclusion` does, which takes seconds."""
    attribute = "com.apple.metadata:com_apple_backup_excludeItem"
    _run_mac_tool("xattr", "-w", attribute, "com.apple.backupd", folder.resolve())


def _run_mac_tool(name: str, *arguments: str | Path) -> str:
    """Its output, which is empty if it fails, and on other systems."""
    program = shutil.which(name)
    if program is None:
        return ""
    done = subprocess.run([program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return done.stdout.strip()
