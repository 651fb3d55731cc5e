"""What the tests of downloads put on their servers."""

import io
import random
import tarfile
import zipfile

from pipeline.sources.base import Destination

DATA = b"\x08" + random.Random(0).randbytes(99_999)
OTHER = b"\x08" + random.Random(1).randbytes(99_999)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 12345\n"
PAGE = b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"
SECRET = "s3cr3t"


def pack(kind, members):
    """A "zip", "tar", "gz", "bz2" or "xz" archive. A member given as text is a symbolic link to that path."""
    packed = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(packed, "w") as archive:
            for name, content in members.items():
                entry = zipfile.ZipInfo(name)
                entry.external_attr = (0o120777 if isinstance(content, str) else 0o100644) << 16
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
        return packed.getvalue()
    with tarfile.open(fileobj=packed, mode="w" if kind == "tar" else f"w:{kind}") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def with_secrets(url):
    return url.replace("://", f"://me:{SECRET}@") + f"?key={SECRET}#{SECRET}"


def obtain(source, folder, present):
    """`present` holds the hashes of the blobs that lie in `folder` already."""
    return source.obtain(Destination(folder, folder / "scratch", {pin: pin for pin in present}))
