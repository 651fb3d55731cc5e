"""Downloading one file into a folder of blobs, from the first of its addresses that delivers it."""

import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pipeline.errors import BuildError, from_os_error
from pipeline.sources.address import beside, file_name, public_url
from pipeline.sources.variables import fill_address
from pipeline.store.digest import hash_bytes
from pipeline.store.file_types import describe_placeholder
from pipeline.store.files import temp_path_for
from pipeline.store.limits import RetryPolicy, download_limit
from pipeline.store.transport import Failure, TooSlow, TransientFailure
from pipeline.store.web import Body, PartialFile, Transfer
from pipeline.util.settings import is_on

_LONGEST_PAUSE = 30
_LONGEST_RATE_LIMIT = 600  # the Hugging Face Hub counts requests in windows of five minutes
_HUB_LOG_IN = "set HF_TOKEN or run `hf auth login`"
_LOG_IN = f"check the address and its credentials; for Hugging Face, use an `hf` source and {_HUB_LOG_IN}"
_FIXES = {401: _LOG_IN, 403: _LOG_IN, 404: "check the address, or the repository, revision and file"}
_HUB_ERRORS = {
    "GatedRepo": (
        "the repository is gated",
        f"ask for access on its page, name it in an `hf` source, and {_HUB_LOG_IN}",
    ),
    "RepoNotFound": (
        "the repository does not exist, or is private",
        f"check its name; if it is private, {_HUB_LOG_IN}",
    ),
    "RevisionNotFound": ("the repository has no such revision", "name one of its branches, tags or commits"),
    "EntryNotFound": ("the repository has no such file", 'check the path under "Files and versions" on its page'),
}
"""By the header X-Error-Code."""
_RATE_LIMIT = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})\b")
"""In the header RateLimit, a quota that is used up, and the seconds until it is renewed."""


class RateLimited(TransientFailure):
    """The server said when it will answer again, so that trying sooner is in vain."""


class WrongFile(Failure):
    """An address delivered all of something else."""


@dataclass
class Address:
    """A place to download from, and what earlier tries have shown of it."""

    written: str
    """The model's address, with any `{env:NAME}` still in it."""
    data_file: str
    token: str
    is_hub: bool
    transfer: Transfer
    token_refused: bool = False
    failed_tries: int = 0
    started_over: bool = False
    failure: Failure | None = None
    last_sha256: str = ""
    """Of its last body that had no stated end."""


def download(
    urls: Sequence[str],
    folder: Path,
    sha256: str = "",
    *,
    data_file: str = "",
    token: str = "",
    offline: str = "",
    is_hub: bool = False,
    on_headers: Callable[[Mapping[str, str]], None] | None = None,
) -> str:
    """Fetch the file that each of `urls` names, or `data_file` beside it, as a blob in `folder`. Returns its hash.

    With no `sha256`, any whole file but a pointer or a page will do.
    `token` is sent as a bearer token to the origin of the first address, and nowhere else. `on_headers` is called
    with those of each answer that led to the file. `offline` names a variable that forbids the download.
    """
    shown = public_url(beside(urls[0], data_file))
    name = file_name(shown)
    if offline := "ZOOMAKE_OFFLINE" if is_on("ZOOMAKE_OFFLINE") else offline:
        raise BuildError(
            f"{name} is not downloaded yet, and {offline} forbids the network",
            details=[shown],
            fix=f"run `doit fetch` once without {offline}",
        )
    policy, check_size = RetryPolicy.from_environment(), partial(download_limit().check, name)
    path = temp_path_for(folder / (sha256 or hash_bytes(shown.encode())))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with PartialFile(path, resume=bool(sha256)) as file:
            if file.sha256 == sha256:
                return file.keep().stem
            transfer = partial(Transfer, name, file, policy, check_size, pinned=bool(sha256), always_bar=True)
            addresses = [
                Address(url, data_file, "" if index else token, is_hub, transfer()) for index, url in enumerate(urls)
            ]
            if delivering := _first_to_deliver(addresses, sha256, policy):
                if on_headers:
                    for answer in (*delivering.response.history, delivering.response):
                        on_headers(answer.headers)
                return file.keep().stem
    except OSError as error:
        if path.is_file():
            path.unlink()  # on a full disk, the build needs the room to record how it ended
        raise from_os_error(error) from None
    if not sha256:
        path.unlink(missing_ok=True)
    raise _undelivered(name, addresses, sha256)


def _first_to_deliver(addresses: list[Address], sha256: str, policy: RetryPolicy) -> Transfer | None:
    """Go through the addresses in order, and again after a pause through those whose failure may pass."""
    pause, has_mirrors = policy.backoff, len(addresses) > 1
    while True:
        for address in addresses:
            if not sha256 and has_mirrors:
                address.transfer.file.restart()
            if _delivers(address, sha256):
                return address.transfer
        asked = [(address, address.failure) for address in addresses if isinstance(address.failure, TransientFailure)]
        waits = [(address, failure) for address, failure in asked if address.failed_tries <= policy.retries]
        if not waits:
            return None
        longest = _LONGEST_RATE_LIMIT if any(isinstance(each, RateLimited) for _, each in waits) else _LONGEST_PAUSE
        seconds = min(max(pause, *(failure.wait for _, failure in waits)), longest)
        if seconds > _LONGEST_PAUSE:
            print(f"{addresses[0].transfer.name}: waiting {seconds:g} s for the server's rate limit", file=sys.stderr)
        time.sleep(seconds)
        pause = min(2 * pause, _LONGEST_PAUSE)
        addresses = [address for address, _ in waits]


def _delivers(address: Address, sha256: str) -> bool:
    try:
        address.transfer.while_advancing(partial(_attempt, address, sha256))
        return True
    except Failure as failure:
        address.failure = failure
        address.failed_tries += 2 if isinstance(failure, TooSlow) else 1  # waiting in vain costs the most
    except BuildError as past_limit:  # another address may hold the right file
        address.failure = Failure("; ".join([past_limit.what, *past_limit.details]), past_limit.fix)
        address.transfer.file.restart()
    return False


def _undelivered(name: str, addresses: list[Address], sha256: str) -> BuildError:
    failures = [(public_url(beside(each.written, each.data_file)), each.failure) for each in addresses if each.failure]
    details = [f"{url}: {failure.reason}" for url, failure in failures]
    wrong = [failure for _, failure in failures if isinstance(failure, WrongFile)]
    fixes = [failure.fix for failure in (*wrong, *(failure for _, failure in failures)) if failure.fix]
    return BuildError(
        f"the download of {name} is not the expected file" if wrong else f"could not download {name}",
        details=[*details, f"expected sha256 {sha256}"] if wrong and sha256 else details,
        fix=fixes[0] if fixes else "check the address and the network, or add `mirrors`; the next run resumes",
    )


def _attempt(address: Address, expected: str) -> None:
    """Complete the file from `address`, or raise a Failure."""
    transfer, file = address.transfer, address.transfer.file
    body = _receive(address)
    if body.resumed and expected not in ("", file.sha256) and not address.started_over:
        file.restart()  # the older part may be the one at fault
        address.started_over, transfer.furthest = True, 0
        body = _receive(address)
    if file.sha256 == expected:
        return
    # Some servers call a stored .tar.gz an encoded .tar.
    if body.encoding and (expected or not transfer.name.endswith((".gz", ".tgz"))):
        transfer.decode(body.encoding)
    elif not body.surely_whole and file.sha256 != address.last_sha256 and not describe_placeholder(file.path):
        address.last_sha256 = file.sha256
        raise TransientFailure(f"it stated no length, so its {file.size} bytes (sha256 {file.sha256}) may be cut short")
    if wrong := _wrong_file(file, expected):
        file.restart()
        raise wrong


def _wrong_file(file: PartialFile, expected: str) -> WrongFile | None:
    if file.sha256 == expected:
        return None
    facts = f"{file.size} bytes with sha256 {file.sha256}"
    if found := describe_placeholder(file.path):
        return WrongFile(f"{found[0]}, not the file itself ({facts})", found[1])
    fix = f'find out why the file differs; its sha256 is "{file.sha256}", which `zoomake pin MODEL` would accept'
    return WrongFile(f"wrong hash: it sent {facts}", fix) if expected else None


def _receive(address: Address) -> Body:
    try:
        url = beside(fill_address(address.written), address.data_file)
    except BuildError as unset:  # a mirror may need no such variable
        raise Failure(unset.what, unset.fix) from None
    try:
        return address.transfer.receive(url, address.token)
    except Failure as failure:
        response = address.transfer.response
        if response.status_code != 401 or not address.token or "X-Error-Code" in response.headers:
            raise _explained(failure, address) from None
    address.token, address.token_refused = "", True  # an expired token must not cost a public file
    return _receive(address)


def _explained(failure: Failure, address: Address) -> Failure:
    """The failure, with what the answer's status and the Hub's headers add to it."""
    status, headers = address.transfer.response.status_code, address.transfer.response.headers
    # The Hub does not tell a stranger whether a repository exists.
    code = headers.get("X-Error-Code", "RepoNotFound" if address.is_hub and status == 401 else "")
    if status == 429 and (limit := _RATE_LIMIT.search(headers.get("RateLimit", ""))):
        reason, wait = f"{failure.reason}: the rate limit ends in {limit[1]} s", int(limit[1]) + 1  # it is rounded down
        failure = RateLimited(reason, wait) if wait <= _LONGEST_RATE_LIMIT else Failure(reason)
        failure.fix = f"try again then; the Hugging Face Hub allows more if you {_HUB_LOG_IN}"
    elif known := _HUB_ERRORS.get(code):
        failure = Failure(f"{failure.reason}: {known[0]}", known[1])
    else:
        failure.fix = _FIXES.get(status, failure.fix)
    if address.token_refused and status == 401:
        failure.reason += " (the token was refused, and may have expired)"
    return failure
