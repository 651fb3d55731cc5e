"""Rewriting the tensors of a serialized model without parsing the rest, by walking protobuf's wire format."""

import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

Buffer = bytes | mmap.mmap
RAW_DATA = 9
"""The number of the field of TensorProto that holds the bytes."""
LENGTH_DELIMITED = 2
PROTOBUF_LIMIT = (2 << 30) - 1

_ONE_TENSOR = 5
# For each message, the fields that can lead to a tensor.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {_ONE_TENSOR: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_FIXED_WIDTHS = {1: 8, 5: 4}
_GROUP_START, _GROUP_END = 3, 4
_DEEPEST = 100  # protobuf's own limit


class WireError(ValueError):
    """The bytes are no whole protobuf message."""


class TooDeep(WireError):
    """The messages are nested past protobuf's limit."""


@dataclass(frozen=True, slots=True)
class FileRange:
    path: Path
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length


Piece = bytes | FileRange
"""Part of a file to be written: bytes at hand, or bytes that lie in another file."""


def fields(data: Buffer, position: int, end: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Each field of the message in a range: its number, wire type, start, payload's start, and end."""
    open_groups = start = 0  # a group is an old kind of unknown field, and counts as one field here
    while position < end:
        if not open_groups:
            start = position
        tag, position = _varint(data, position, end, 32)
        kind = tag & 7
        payload = position
        if kind == LENGTH_DELIMITED:
            length, payload = _varint(data, position, end, 32)
            position = payload + length
        elif kind == 0:
            position = _varint(data, position, end, 64)[1]
        elif kind in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[kind]
        elif kind == _GROUP_START or (kind == _GROUP_END and open_groups):
            open_groups += 1 if kind == _GROUP_START else -1
        else:
            raise WireError(f"byte {start} starts no field")
        if position > end:
            raise WireError(f"the field at byte {start} needs {position - end} bytes more than there are")
        if not open_groups:
            yield tag >> 3, kind, start, payload, position


def header(number: int, length: int) -> bytes:
    """What stands before a payload of `length` bytes in field `number`."""
    encoded = bytearray()
    for value in (number << 3 | LENGTH_DELIMITED, length):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def rewrite_tensors(
    data: Buffer, worth_entering: Callable[[int, int], bool], rewrite: Callable[[int, int], list[Piece]]
) -> list[Piece]:
    """The model in `data`, with tensors replaced by what `rewrite` makes of their ranges.

    A message is passed on untouched unless `worth_entering` accepts its range.
    """

    def visit(message: str, start: int, end: int, depth: int) -> list[Piece]:
        if message == "tensor":
            return rewrite(start, end)
        if depth > _DEEPEST:
            raise TooDeep("its graphs are nested too deeply")
        children = _CHILDREN[message]
        if message == "attribute" and sum(field[0] == _ONE_TENSOR for field in fields(data, start, end)) > 1:
            return [data[start:end]]  # protobuf merges these into one tensor, so no part can be judged alone
        pieces: list[Piece] = []
        copied = start
        for number, kind, field_start, payload, field_end in fields(data, start, end):
            if number in children and kind == LENGTH_DELIMITED and worth_entering(payload, field_end):
                inner = visit(children[number], payload, field_end, depth + 1)
                pieces += [data[copied:field_start], header(number, sum(map(len, inner))), *inner]
                copied = field_end
        return [*pieces, data[copied:end]]

    return visit("model", 0, len(data), 0)


def _varint(data: Buffer, position: int, end: int, bits: int) -> tuple[int, int]:
    value = shift = 0
    while position < end and shift < bits:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise WireError(f"the number before byte {position} has no end")
