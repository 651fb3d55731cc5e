"""What a folder that was pulled with a key accepts from then on: that key's releases, and no older one."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from pipeline.artifact.index import Index
from pipeline.errors import BuildError
from pipeline.release.signing import PIN_FILE, PublicKey
from pipeline.store.files import json_bytes, read_json
from pipeline.store.json_spec import is_valid

FORMAT = 1
_FORGET = "--forget-key"


class _Record(TypedDict):
    format: int
    public_key: str
    serial: int


@dataclass(frozen=True)
class PinnedKey:
    key: PublicKey
    serial: int = 0
    """That of the last release that was pulled."""

    def accept(self, index: Index, data: bytes, where: str, *, allow_older: bool) -> "PinnedKey":
        """The pin after a pull from this release. Raises unless the key signed `data`, the index's bytes."""
        if "signature" not in index:
            fix = f"publish it with --sign; to pull with no check, leave out --key and add {_FORGET}"
            raise BuildError("the release is not signed", where=where, fix=fix)
        signature = index["signature"]
        if signature["key"] != self.key.fingerprint:
            details = [f"it names the key {signature['key'][:16]!a}", f"yours is {self.key.fingerprint[:16]!a}"]
            fix = f"if the publisher changed keys, give the new one with --key, and add {_FORGET}"
            raise BuildError("the release is signed with another key", details=details, where=where, fix=fix)
        if not self.key.has_signed(data):
            fix = "find out who wrote to the release, and publish it again"
            raise BuildError("the index was changed after it was signed", where=where, fix=fix)
        if signature["serial"] < self.serial and not allow_older:
            what = "the release is older than the one that this folder was last pulled from"
            raise BuildError(what, where=where, fix="to go back on purpose, add --allow-older")
        return PinnedKey(self.key, signature["serial"])

    def to_bytes(self) -> bytes:
        return json_bytes(_Record(format=FORMAT, public_key=self.key.pem, serial=self.serial))


def pin_for(folder: Path, key_file: str | None, *, forget: bool) -> PinnedKey | None:
    """The key that a pull into this folder must check, if any."""
    given = None if key_file is None else PinnedKey(PublicKey.read(key_file))
    path = folder / PIN_FILE
    if forget or not os.path.lexists(path):
        return given
    record = read_json(path)
    if not is_valid(record, _Record) or record["format"] != FORMAT:
        what = "the folder's record of its key is damaged, or a later zoomake wrote it"
        raise BuildError(what, where=str(path), fix=f"give the key again with --key, and add {_FORGET}")
    remembered = PinnedKey(PublicKey.parse(record["public_key"], str(path)), record["serial"])
    if given and given.key.pem != remembered.key.pem:
        what = "the folder was pulled with another key"
        raise BuildError(what, where=str(folder), fix=f"to trust {key_file} from now on, add {_FORGET}")
    return remembered
