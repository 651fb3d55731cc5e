"""Downloading one file into a folder of blobs, from the first of its addresses that delivers it."""

import time
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import BuildError, from_os_error
from pipeline.sources.address import file_name, public_url
from pipeline.sources.attempt import Address, WrongFile, attempt
from pipeline.sources.limits import Patience
from pipeline.sources.partial import Partial
from pipeline.sources.transport import Failure, Passing, TooSlow
from pipeline.store.digest import hash_bytes
from pipeline.store.files import temp_path_for
from pipeline.util.settings import is_on

_LONGEST_PAUSE = 30


def download(urls: Sequence[str], folder: Path, sha256: str = "", *, token: str = "") -> str:
    """Fetch the file that each of `urls` names, as a blob in `folder`, and return its hash.

    With no `sha256`, any whole file but a pointer or a page will do.
    `token` is sent as a bearer token to the origin of the first address, and nowhere else.
    """
    name = file_name(urls[0])
    if is_on("ZOOMAKE_OFFLINE"):
        raise BuildError(
            f"{name} is not downloaded yet, and ZOOMAKE_OFFLINE forbids the network",
            details=[public_url(urls[0])],
            fix="run `doit fetch` once without ZOOMAKE_OFFLINE",
        )
    patience = Patience.from_environment()
    addresses = [Address(url, "" if index else token) for index, url in enumerate(urls)]
    path = temp_path_for(folder / (sha256 or hash_bytes(public_url(urls[0]).encode())))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with Partial(path, resume=bool(sha256)) as partial:
            blob = _complete(partial, addresses, sha256, patience)
    except OSError as error:
        if path.is_file():
            path.unlink()  # on a full disk, the build needs the room to record how it ended
        raise from_os_error(error) from None
    if blob:
        return blob.stem
    if not sha256:
        path.unlink(missing_ok=True)
    raise _undelivered(name, addresses, sha256)


def _complete(partial: Partial, addresses: list[Address], sha256: str, patience: Patience) -> Path | None:
    """Go through the addresses in order, and again after a pause through those whose failure may pass."""
    if partial.sha256 == sha256:
        return partial.keep()
    pause = patience.backoff
    while True:
        for address in addresses:
            if not sha256 and len(addresses) > 1:
                partial.restart()
            if blob := _while_advancing(address, partial, sha256, patience):
                return blob
        asked = [(address, address.failure.wait) for address in addresses if isinstance(address.failure, Passing)]
        waits = [(address, wait) for address, wait in asked if address.strikes <= patience.retries]
        if not waits:
            return None
        time.sleep(min(max(pause, *(wait for _, wait in waits)), _LONGEST_PAUSE))
        pause = min(2 * pause, _LONGEST_PAUSE)
        addresses = [address for address, _ in waits]


def _while_advancing(address: Address, partial: Partial, sha256: str, patience: Patience) -> Path | None:
    """Try an address, and again at once for as long as each try gets further at a fair speed."""
    while True:
        address.furthest = max(address.furthest, partial.size)
        started = time.monotonic()
        try:
            return attempt(address, partial, sha256, patience)
        except Failure as failure:
            address.failure = failure
        except BuildError as past_limit:  # another address may hold the right file
            address.failure = Failure("; ".join([past_limit.what, *past_limit.details]), past_limit.fix)
            partial.restart()
        if not isinstance(address.failure, Passing):
            return None
        if partial.size - address.furthest <= patience.min_speed * max(time.monotonic() - started, 1):
            address.strikes += 2 if isinstance(address.failure, TooSlow) else 1  # waiting in vain costs the most
            return None


def _undelivered(name: str, addresses: list[Address], sha256: str) -> BuildError:
    failures = [(public_url(address.url), address.failure) for address in addresses if address.failure]
    details = [f"{url}: {failure.reason}" for url, failure in failures]
    wrong = [failure for _, failure in failures if isinstance(failure, WrongFile)]
    fixes = [failure.fix for failure in (*wrong, *(failure for _, failure in failures)) if failure.fix]
    return BuildError(
        f"the download of {name} is not the expected file" if wrong else f"could not download {name}",
        details=[*details, f"expected sha256 {sha256}"] if wrong and sha256 else details,
        fix=fixes[0] if fixes else "check the address and the network, or add `mirrors`; the next run resumes",
    )
