"""Names that stand for a file inside a folder: archive members and external-data locations, from any system."""

from pathlib import PurePosixPath, PureWindowsPath


def plain_name(name: str) -> str:
    """The name with forward slashes and no "." parts."""
    return str(PurePosixPath(name.replace("\\", "/")))


def leaves_folder(name: str) -> bool:
    """Whether the name is anything but a way down from the folder."""
    path = PureWindowsPath(name)
    return not path.parts or bool(path.anchor) or ".." in path.parts or "\0" in name
