"""From a `source` table, or an entry of `files`, to its class."""

import os
import re
from collections.abc import Sequence
from typing import Any

from pipeline.errors import BuildError
from pipeline.manifest import schema
from pipeline.manifest.document import checked
from pipeline.manifest.formats import inner_name, require_encodable
from pipeline.manifest.names import check_file_name
from pipeline.manifest.places import Keys, Place, place
from pipeline.manifest.validation import Schema
from pipeline.sources.base import Source
from pipeline.sources.command import CommandSource, writes_folder
from pipeline.sources.local import PathSource
from pipeline.sources.member import MemberSource, member_of
from pipeline.sources.url import UrlSource
from pipeline.util.text import quoted

Table = dict[str, Any]

_CLASSES: dict[str, type[Source]] = {"url": UrlSource, "path": PathSource, "command": CommandSource}


class ModelSources:
    """Reads the sources of one model, of its parts and of its side files."""

    def __init__(self, model: Table, keys: Keys) -> None:
        self.declared: dict[Place, Source] = {}
        """Each `source` table, by its place."""
        self.has_members = False
        """Whether a part or a file has been taken from the model's own source."""
        self._keys = keys
        self._own = self._read(model["source"], [*keys, "source"]) if "source" in model else None

    def of_model(self) -> Source:
        """Ask for it last: a source from which others take members is obtained once, for all of them."""
        if self._own is None:
            raise BuildError('key "source" is missing', where=place(self._keys), fix="add source, as a table, or parts")
        if self.has_members and not self._own.local_member("."):
            return member_of(self._own, self._own.split()[1])
        return self._own

    def of_part(self, part: Table, keys: Keys) -> Source:
        if ("source" in part) == ("member" in part):
            fix = 'give it a `source` of its own, or a `member` of the model\'s, such as member = "encoder.onnx"'
            raise BuildError("a part needs either `source` or `member`", where=place(keys), fix=fix)
        if "member" in part:
            return self._member(part["member"], keys)
        return _member_apart(self._read(part["source"], [*keys, "source"]))

    def of_files(self, owner: Table, keys: Keys) -> dict[str, Source]:
        """The `files` of a model or a target."""
        files: dict[str, Source] = {}
        for written, entry in owner.get("files", {}).items():
            at = [*keys, "files", written]
            name = check_file_name(written, place(at))
            if isinstance(entry, str):
                files[name] = PathSource(entry)
            elif entry.keys() == {"member"}:
                files[name] = self._member(checked(entry, schema.MEMBER, at)["member"], at)
            elif len(entry) == 1 and (suffix := next(iter(entry))) not in schema.SOURCES:
                what = f'the name "{written}.{suffix}" has a dot, which TOML reads as a table inside a table'
                raise BuildError(what, where=place(at), fix=f'put the name in quotes: "{written}.{suffix}"')
            else:
                files[name] = _member_apart(self._read(entry, at))
            if isinstance(source := files[name], MemberSource) and not source.member:
                raise BuildError("the source gives a folder", where=place(at), fix="name one file in it with `member`")
        return files

    def _member(self, member: str, keys: Keys) -> Source:
        if self._own is None:
            fix = "give the model a `source` that is an archive, a folder or an exporter"
            raise BuildError(f'the model has no source to take "{member}" from', where=place(keys), fix=fix)
        self.has_members = True
        return member_of(self._own, member)

    def _read(self, table: Table, keys: Keys) -> Source:
        kinds = [kind for kind in schema.SOURCES if kind in table]
        if len(kinds) != 1:
            every_key: dict[str, Schema] = {key: {} for kind in schema.SOURCES.values() for key in kind["properties"]}
            checked(table, schema.table(every_key), keys)
            raise BuildError(
                f"the source has {quoted(kinds, ' and ') or 'no kind'}",
                where=place(keys),
                fix=f"give exactly one of {quoted(schema.SOURCES)}",
            )
        table = {key: value for key, value in table.items() if not (key == "export" and value is False)}
        is_export = "export" in table and kinds[0] in schema.CHECKPOINTS
        values = checked(table, (schema.CHECKPOINTS if is_export else schema.SOURCES)[kinds[0]], keys)
        if "command" in values:
            values["command"] = command_arguments(values["command"], [*keys, "command"], may_write_folder=True)
        if "data" in values:
            values["data"] = _data(values["data"], [*keys, "data"])
        if "hf" in values and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", values["hf"]):
            fix = 'write it as "owner/name"'
            raise BuildError("this is no repository's name", where=place([*keys, "hf"]), fix=fix)
        member = "" if "url" in values else values.pop("member", "")  # a download unpacks its own member
        fields: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
        source = self.declared[place(keys)] = _source_of(kinds[0], fields, is_export)
        gives_folder = is_export or writes_folder(values.get("command", ()))
        return member_of(source, member) if member or gives_folder else source


def _source_of(kind: str, fields: Table, is_export: bool) -> Source:
    """The Hub's client and the exporter are slow to import, so only a zoo that uses them does."""
    if kind != "hf" and not is_export:
        return _CLASSES[kind](**fields)
    from pipeline.sources.hub import COMMIT, HubSource

    if not is_export:
        return HubSource(**fields)
    from pipeline.sources.checkpoint import CheckpointSource

    if COMMIT.fullmatch(fields.get("revision", "").lower()):
        fields["revision"] = fields["revision"].lower()
    return CheckpointSource(**fields)


def check_arguments(arguments: Sequence[str], where: str = "", *, may_write_folder: bool = False) -> None:
    if not any("{output}" in argument for argument in arguments) and not (
        may_write_folder and writes_folder(arguments)
    ):
        raise BuildError("the command is not told where to write", where=where, fix='add "{output}" to its arguments')
    for argument in arguments:
        if "\0" in argument:
            raise BuildError("an argument holds a NUL character", where=where, fix="remove it")
        require_encodable(argument, where)


def command_arguments(arguments: list[str], keys: Keys, *, may_write_folder: bool = False) -> list[str]:
    check_arguments(arguments, place(keys), may_write_folder=may_write_folder)
    # A backslash may belong to a pattern, so it is changed only where that reveals a file.
    return [
        forward if (forward := argument.replace("\\", "/")) != argument and os.path.isfile(forward) else argument
        for argument in arguments
    ]


def _member_apart(source: Source) -> Source:
    """A member is taken from its archive by a job of its own, so that several members share one download."""
    member = source.split()[1]
    return member_of(source, member) if member else source


def _data(files: Table, keys: Keys) -> dict[str, str]:
    try:
        return {inner_name(name): sha256 for name, sha256 in files.items()}
    except BuildError as error:
        raise error.at(place(keys)) from None
