"""The Hugging Face Hub: the `hf` source, which is a file, and what a repository holds. Settings are its client's."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from pipeline.errors import BuildError
from pipeline.sources.address import public_url
from pipeline.sources.remote import RemoteSource
from pipeline.store.digest import blob_name
from pipeline.store.limits import RetryPolicy
from pipeline.store.text import read_text
from pipeline.util.settings import is_on, setting

_DEFAULT_ENDPOINT = "https://huggingface.co"
_SITE = r"https?://(?:www\.)?(?:huggingface\.co|hf\.co)"
_REPOSITORY = r"(?P<kind>datasets/|spaces/)?(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)"
_FILE_PAGE = re.compile(
    rf"{_REPOSITORY}/(?:blob|resolve|raw)/(?P<revision>(?:refs/(?:pr|convert)/)?[^/]+)/(?P<file>.+)"
)
_FOLDER_PAGE = re.compile(rf"{_REPOSITORY}(?:/tree/(?P<revision>(?:refs/(?:pr|convert)/)?[^/]+)(?P<folder>/.+)?)?/?")
_FILE_SUFFIX = re.compile(r"\.(onnx|onnxtxt|zip|tar|tgz|gz|bz2|xz)$", re.IGNORECASE)
COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True, slots=True)
class HubSource(RemoteSource):
    is_hub = True

    hf: str
    file: str
    revision: str = "main"
    sha256: str = ""
    data: Mapping[str, str] = field(default_factory=dict)

    def model_addresses(self) -> list[str]:
        return [f"{_endpoint()}/{quote(self.hf)}/resolve/{quote(self.revision, safe='')}/{quote(self.file)}"]

    def identity(self) -> list[str]:
        return [self.hf, self.revision, self.file]  # another endpoint is a mirror

    def token(self) -> str:
        variable = next(filter(setting, ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")), "")
        token = setting(variable) if variable else _stored_token()
        if not re.fullmatch(r"[!-~]*", token):
            what = f"{variable or _token_file()} holds a space or a character that no token has"
            raise BuildError(what, fix="set it to the token alone" if variable else "run `hf auth login` again")
        return token

    def offline_setting(self) -> str:
        return next(filter(is_on, ("ZOOMAKE_OFFLINE", "HF_HUB_OFFLINE")), "")

    def file_name_in_key(self) -> str:
        return self.file

    def public_location(self) -> dict[str, Any]:
        return {"hf": self.hf, "file": self.file, "revision": self.revision}

    def download_at_commit(self, folder: Path) -> "HubSource":
        """Download the model. Returns the source with its hash, and with the commit if the Hub names it."""
        from pipeline.store import transport  # importing requests is slow

        answers: list[Mapping[str, str]] = []
        sha256 = self.download(folder, on_headers=answers.append)
        if not _commit_in(answers):  # some mirrors name it only when asked as the Hub's client asks
            url, policy = self.model_addresses()[0], RetryPolicy.from_environment()
            with suppress(transport.Failure), transport.get(url, {}, self.token(), policy, "HEAD") as response:
                answers = [each.headers for each in (*response.history, response)]
        return replace(self, sha256=sha256, revision=_commit_in(answers) or self.revision)


@dataclass(frozen=True, slots=True)
class _Description(HubSource):
    """What the Hub's API says of a repository. As a download, it gets the same token, retries and errors."""

    def model_addresses(self) -> list[str]:
        return [f"{_endpoint()}/api/models/{quote(self.hf)}/revision/{quote(self.revision, safe='')}?blobs=true"]


@dataclass(frozen=True, slots=True)
class Repository:
    """A model's repository at one commit."""

    name: str
    commit: str
    files: Mapping[str, str]
    """Each file with its sha256, which is empty where the Hub does not give it."""
    licence: str

    @classmethod
    def read(cls, name: str, revision: str) -> "Repository":
        try:
            return cls._read(name, revision)
        except BuildError:
            with suppress(BuildError):  # some mirrors describe a commit only under its branch's name
                if COMMIT.fullmatch(revision) and (newest := cls._read(name, "main")).commit == revision:
                    return newest
            raise

    @classmethod
    def _read(cls, name: str, revision: str) -> "Repository":
        import tempfile

        source = _Description(name, "", revision)
        if offline := source.offline_setting():
            raise BuildError(f"{name} is on the Hub, and {offline} forbids the network", fix=f"unset {offline} once")
        with tempfile.TemporaryDirectory() as folder:
            try:
                answer = Path(folder, blob_name(source.download(Path(folder)))).read_bytes()
            except BuildError as error:
                error.what = f"could not look up the repository {name} on the Hugging Face Hub"
                raise
        try:
            told = json.loads(answer)
            files = {each["rfilename"]: (each.get("lfs") or {}).get("sha256", "") for each in told["siblings"]}
            licence = (told.get("cardData") or {}).get("license")
            if COMMIT.fullmatch(told["sha"]) and all(re.fullmatch("([0-9a-f]{64})?", pin) for pin in files.values()):
                return cls(name, told["sha"], files, licence if isinstance(licence, str) else "")
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise BuildError(f"{public_url(_endpoint())} names no commit and files of {name}", fix="check HF_ENDPOINT")


@dataclass(frozen=True, slots=True)
class RepositoryPage:
    name: str
    revision: str = "main"
    folder: str = ""


def repository_named(word: str) -> RepositoryPage | None:
    """The repository that OWNER/NAME stands for, unless the word is more like a model file's path."""
    name = word.strip().removesuffix("/")
    return (
        RepositoryPage(name) if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not _FILE_SUFFIX.search(name) else None
    )


def parse_hub_address(url: str) -> HubSource | RepositoryPage | str:
    """The file or repository that an address on the Hub names, as a browser shows it. Any other address is returned.

    A file of a data set or a Space, which `hf` cannot name, gives the address from which it downloads.
    """
    plain = public_url(url)
    site = re.match(rf"({_SITE}|{re.escape(public_url(_endpoint()))})/", plain, re.IGNORECASE)
    if not site or not url.startswith(site.group()):  # an address with a password of its own stays as it is
        return url
    path = plain[site.end() :]
    if page := _FILE_PAGE.fullmatch(path):
        if page["kind"]:
            return f"{site.group()}{page['kind']}{page['repository']}/resolve/{page['revision']}/{page['file']}"
        return HubSource(page["repository"], unquote(page["file"]), unquote(page["revision"]))
    page = _FOLDER_PAGE.fullmatch(path)
    if not page or _FILE_SUFFIX.search(path):  # a mirror may serve plain files too
        return url
    if page["kind"]:
        raise BuildError(
            f"{plain} is the page of a data set or a Space",
            fix='open the model\'s file under "Files and versions", and give that address',
        )
    folder = unquote(page["folder"] or "").strip("/")
    return RepositoryPage(page["repository"], unquote(page["revision"] or "main"), folder)


def _commit_in(answers: list[Mapping[str, str]]) -> str:
    named = (headers.get("X-Repo-Commit", "") for headers in reversed(answers))
    return next(filter(COMMIT.fullmatch, named), "")


def _endpoint() -> str:
    return setting("HF_ENDPOINT").rstrip("/") or _DEFAULT_ENDPOINT


def _token_file() -> str:
    home = setting("HF_HOME") or os.path.join(setting("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return os.path.expandvars(os.path.expanduser(setting("HF_TOKEN_PATH") or os.path.join(home, "token")))


def _stored_token() -> str:
    """The token that `hf auth login` saved, if this user can read one."""
    path = _token_file()
    try:
        return "" if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") else read_text(Path(path), path, 1 << 20).strip()
    except OSError:
        return ""
