"""Taking single files out of a zip or tar archive.

A member is stored by its hash and never by its name, so no name can place it outside the folder.
"""

import bz2
import errno
import gzip
import io
import lzma
import stat
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from pipeline.errors import BuildError, from_os_error
from pipeline.sources.base import member_name
from pipeline.store.digest import HashingWriter, blob_name, keep_as_blob
from pipeline.store.file_types import archive_format, describe_wrong_format
from pipeline.store.files import CHUNK_BYTES, leaves_folder, temp_path_for
from pipeline.store.limits import unpack_limit

MAX_MEMBERS = 100_000
_PLAIN_ZIP_MODES = (0, stat.S_IFREG, stat.S_IFIFO)  # the last marks a file that was packed from a pipe
_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
# zipfile raises RuntimeError for a password, and NotImplementedError, a kind of it, for a method that it lacks.
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, RuntimeError)


@dataclass(frozen=True)
class _Member:
    size: int
    is_plain_file: bool
    mode: int
    open: Callable[[], IO[bytes] | None]


class Archive:
    """An open archive, which errors call `name`. Members go into `folder`, which has the blobs of `present`."""

    def __init__(self, path: Path, name: str, folder: Path, present: Collection[str] = ()) -> None:
        if not archive_format(path):
            what, fix = describe_wrong_format(path) or ("it has no members", "remove `member`")
            raise BuildError(f"{name} is not a zip or tar archive: {what}", fix=fix)
        self.name = name
        self._path = path
        self._folder = folder
        self._present = present
        self._limit = unpack_limit(path.stat().st_size)
        self._members: dict[str, _Member] = {}
        self._files = ExitStack()
        weakref.finalize(self, self._files.close)  # members are asked for as long as anyone holds the archive
        total = 0
        with self._reading():
            for count, (packed_name, member) in enumerate(self._list(), 1):
                total += max(member.size, 0) if member else 0
                self._limit.check(name, total)
                if count > MAX_MEMBERS:
                    raise BuildError(f"{name} has more than the limit of {MAX_MEMBERS} members", fix="repack it")
                if member:
                    self._members[member_name(packed_name)] = member

    @property
    def names(self) -> Collection[str]:
        """Those of all members but folders."""
        return self._members.keys()

    def is_plain_file(self, name: str) -> bool:
        return self._members[name].is_plain_file

    def extract(self, name: str) -> Path:
        """The blob of a member."""
        member = self._members[name]
        if leaves_folder(name) or not member.is_plain_file:
            fault = "lies outside the archive's folder" if leaves_folder(name) else "is a link or a special file"
            raise BuildError(f'"{name}" in {self.name} {fault}', fix="use a plain file that lies inside the archive")
        incoming = temp_path_for(self._folder / "incoming")
        with self._reading(), HashingWriter(incoming) as writer, member.open() or io.BytesIO() as file:
            while chunk := file.read(CHUNK_BYTES):
                self._limit.check(self.name, writer.size + len(chunk))
                writer.write(chunk)
            sha256 = writer.finish()
            if sha256 not in self._present:
                return keep_as_blob(writer.path, sha256)
            writer.discard()
        return self._folder / blob_name(sha256)

    def extract_all(self, executable: set[str]) -> dict[str, Path]:
        """The blob of each plain file inside the archive's folder. Programs' names are added to `executable`."""
        executable.update(name for name, member in self._members.items() if member.mode & stat.S_IXUSR)
        return {name: self.extract(name) for name in self.names if self.is_plain_file(name) and not leaves_folder(name)}

    def _list(self) -> Iterator[tuple[str, _Member | None]]:
        """Each entry's name, with None for a folder. An entry's content is not touched before the next is asked for."""
        packing = archive_format(self._path)
        if packing == "zip":
            zipped = self._files.enter_context(zipfile.ZipFile(self._path))
            for entry in zipped.infolist():
                mode = entry.external_attr >> 16
                member = _Member(
                    entry.file_size, stat.S_IFMT(mode) in _PLAIN_ZIP_MODES, mode, partial(zipped.open, entry)
                )
                yield _zipped_name(entry), None if entry.filename.endswith(("/", "\\")) else member
            return
        decompress = _DECOMPRESSORS.get(packing)
        stream = self._files.enter_context(decompress(self._path) if decompress else self._path.open("rb"))
        copy = self._files.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
        source: Any = _TarSource(stream, copy if decompress else stream, partial(self._limit.check, self.name))
        tar = tarfile.TarFile(fileobj=source)
        for info in tar:
            member = _Member(info.size, info.isreg(), info.mode, partial(tar.extractfile, info))
            yield info.name, None if info.isdir() else member

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise from_os_error(error) from None
            raise BuildError(
                f"{self.name} cannot be read as a zip or tar archive",
                details=[str(error)[:200]],
                fix="use an undamaged zip or tar archive with no password, or the address of the model itself",
            ) from None


class _TarSource:
    """A tar, read within limits. If compressed, it is unpacked once into `copy`, so that going back costs nothing."""

    def __init__(self, stream: IO[bytes], copy: IO[bytes], check_size: Callable[[int], None]) -> None:
        self._stream = stream
        self._copy = copy
        self._check_size = check_size
        self._unpacked = 0
        self.seek = copy.seek
        self.tell = copy.tell
        self.seekable = copy.seekable

    def read(self, count: int) -> bytes:
        if not 0 <= count <= 2 * CHUNK_BYTES:  # tarfile reads a header whole, whatever size it claims
            raise tarfile.ReadError("a header is too large")
        position = self._copy.tell()
        self._check_size(position + count)
        if self._copy is not self._stream:
            self._copy.seek(self._unpacked)
            while self._unpacked < position + count and (chunk := self._stream.read(CHUNK_BYTES)):
                self._unpacked += self._copy.write(chunk)
            self._copy.seek(position)
        return self._copy.read(count)


def _zipped_name(entry: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without saying so, and zipfile then reads them in the code page of DOS."""
    with suppress(UnicodeError):
        return entry.filename.encode("cp437").decode()
    return entry.filename
