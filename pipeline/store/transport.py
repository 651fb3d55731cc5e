"""One HTTP request and its redirects: bounded in time, with each credential kept to its own origin.

The libraries' error texts and log lines quote whole addresses, so none of them is passed on.
"""

import logging
import os
import ssl
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException, responses
from urllib.parse import SplitResult, unquote_to_bytes, urljoin, urlsplit

import requests
import urllib3
from requests.auth import HTTPBasicAuth

from pipeline.store.limits import RetryPolicy
from pipeline.util.threads import in_background

_MAX_REDIRECTS = 20
_READ_BYTES = 1 << 20
_DEFAULT_PORTS = {"http": 80, "https": 443}
TRANSIENT_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505}
_ENCODINGS = {"x-gzip", *urllib3.HTTPResponse.CONTENT_DECODERS}
_THREAD_NAME = "zoomake-request"
_NETWORK_ERRORS = (OSError, ValueError, HTTPException, urllib3.exceptions.HTTPError)

Origin = tuple[str, str, int]
Authorize = Callable[[requests.PreparedRequest], requests.PreparedRequest]

for _logger in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_logger).addFilter(lambda record: record.threadName != _THREAD_NAME)


class Failure(Exception):
    """An address did not deliver. The reason holds no secret."""

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.fix = fix


class TransientFailure(Failure):
    """A failure that another try may not meet. `wait` is the pause that the server asked for."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


class TooSlow(TransientFailure):
    def __init__(self, reason: str) -> None:
        super().__init__(f"timed out: {reason}")
        self.fix = "try again later, or allow more time with ZOOMAKE_DOWNLOAD_TIMEOUT and ZOOMAKE_DOWNLOAD_MIN_SPEED"


class _Session(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """Hide redirects from requests, which reads their bodies without limit even when told not to follow them."""


@contextmanager
def get(
    url: str, headers: Mapping[str, str], token: str, policy: RetryPolicy, method: str = "GET"
) -> Iterator[requests.Response]:
    """The response at the end of the redirects, with its body unread. `token` is for the origin of `url` alone."""
    credentials: dict[Origin, Authorize] = {}
    sessions: dict[Origin, requests.Session] = {}  # cookies alone would not tell ports apart
    redirects: list[requests.Response] = []
    with ExitStack() as stack:
        for hop in range(_MAX_REDIRECTS + 1):
            parts, origin = _parse(url, "the redirect's target" if hop else "it")
            if parts.username or parts.password:
                user, password = (unquote_to_bytes(part or "") for part in (parts.username, parts.password))
                credentials[origin] = HTTPBasicAuth(user, password)
            elif token and not hop:
                credentials[origin] = _bearer(token)
            if origin not in sessions:
                sessions[origin] = stack.enter_context(_Session())
            url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
            try:
                response = _send(sessions[origin], method, url, headers, _credential(credentials, origin), policy)
            except Failure as failure:
                failure.reason += f" (after a redirect to {origin[1]})" if hop else ""
                raise
            with response:
                if not response.is_redirect:
                    response.history = redirects
                    yield response
                    return
            redirects.append(response)
            url = _redirect_target(url, response.headers["Location"])
    raise Failure(f"it redirects more than {_MAX_REDIRECTS} times")


def refusal(response: requests.Response) -> Failure:
    """The failure that a response's status stands for."""
    status = response.status_code
    reason = f"HTTP {status} {responses.get(status, '')}".strip()  # the server's own words could echo a secret
    if status not in TRANSIENT_STATUSES:
        return Failure(reason)
    try:
        return TransientFailure(reason, urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0")))
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return TransientFailure(reason)


def continues(response: requests.Response, offset: int, begun: str) -> bool:
    """Whether a partial response carries on from `offset`, in the version of the file that was `begun`."""
    starts_there = response.headers.get("Content-Range", "").startswith(f"bytes {offset}-")
    return starts_there and not (offset and (content_encoding(response) or begun not in ("", version(response))))


def version(response: requests.Response) -> str:
    """The file's strong ETag or its date, as If-Range takes them."""
    tag = response.headers.get("ETag", "")
    return tag if tag.startswith('"') else response.headers.get("Last-Modified", "")


def content_encoding(response: requests.Response) -> str:
    encoding = response.headers.get("Content-Encoding", "").strip().lower()
    return encoding if encoding in _ENCODINGS else ""


def read_body(response: requests.Response, policy: RetryPolicy) -> Generator[bytes, None, None]:
    """The body's bytes as they were sent, each as soon as it arrives. A server that is too slow is cut off."""
    received = 0
    finished, starved = threading.Event(), threading.Event()

    def watch() -> None:
        seen = 0
        while not finished.wait(policy.timeout):
            if received - seen < policy.min_speed * policy.timeout:
                starved.set()
                with suppress(OSError, ValueError, RuntimeError):  # the body may have ended meanwhile
                    response.raw.shutdown()
                return
            seen = received

    threading.Thread(target=watch, daemon=True).start()
    try:
        while not starved.is_set() and (chunk := response.raw.read1(_READ_BYTES, decode_content=False)):
            received += len(chunk)
            yield chunk
    except _NETWORK_ERRORS as error:
        if not starved.is_set():
            timed_out = any(isinstance(cause, TimeoutError) for cause in _causes(error))
            raise (_explain(error, policy) if timed_out else TransientFailure("the download was cut short")) from None
    finally:
        finished.set()
    if starved.is_set():
        raise TooSlow(f"it sent less than {policy.min_speed} bytes a second for {policy.timeout:g} s")


def _parse(url: str, subject: str) -> tuple[SplitResult, Origin]:
    with suppress(ValueError):
        parts = urlsplit(url)
        # Parsers disagree on where a host with a backslash ends.
        if parts.scheme in _DEFAULT_PORTS and parts.hostname and "\\" not in parts.netloc.rpartition("@")[2]:
            return parts, (parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme])
    raise Failure(f"{subject} is no valid http or https address", "correct it; percent-encode / ? and # in a password")


def _redirect_target(url: str, location: str) -> str:
    with suppress(UnicodeError):
        location = location.encode("latin-1").decode()  # servers send UTF-8, and headers are read as Latin-1
    try:
        return urljoin(url, location)
    except ValueError:
        return ""


def _bearer(token: str) -> Authorize:
    def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {token}"
        return request

    return authorize


def _credential(credentials: Mapping[Origin, Authorize], origin: Origin) -> Authorize | None:
    scheme, host, port = origin
    upgraded_from = ("http", host, 80) if (scheme, port) == ("https", 443) else origin
    return credentials.get(origin) or credentials.get(upgraded_from)


def _send(
    session: requests.Session,
    method: str,
    url: str,
    headers: Mapping[str, str],
    auth: Authorize | None,
    policy: RetryPolicy,
) -> requests.Response:
    """Ask on another thread, since a socket's time limit bounds neither a name's look-up nor trickling headers."""
    variables = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
    trusted = next(filter(None, map(os.environ.get, variables)), "")
    if trusted and url.startswith("https:") and not os.path.exists(trusted):
        raise Failure(f"the CA certificates at {trusted} do not exist", f"correct {' or '.join(variables)}")

    def ask() -> requests.Response:
        return session.request(
            method, url, headers=headers, auth=auth, stream=True, timeout=policy.timeout, verify=trusted or True
        )

    answer = in_background(ask, _THREAD_NAME)
    try:
        return answer.result(2 * policy.timeout)  # to connect, and then to answer
    except _NETWORK_ERRORS as error:
        answer.add_done_callback(_hang_up)
        raise _explain(error, policy) from None


def _hang_up(late: Future[requests.Response]) -> None:
    if not late.exception():
        late.result().close()


def _explain(error: BaseException, policy: RetryPolicy) -> Failure:
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError):
            fix = "if you trust its issuer, name the issuer's certificate in REQUESTS_CA_BUNDLE"
            return Failure(f"its TLS certificate is refused: {cause.verify_message}", fix)
        if isinstance(cause, TimeoutError):
            return TooSlow(f"no answer for {policy.timeout:g} s")
    if isinstance(error, ValueError):
        return Failure(f"the address, a proxy's address or the answer is malformed ({type(error).__name__})")
    said = next((cause.strerror for cause in reversed(causes) if isinstance(cause, OSError) and cause.errno), "")
    route = " through the proxy" if isinstance(error, requests.exceptions.ProxyError) else ""
    return TransientFailure(f"the connection{route} failed: {said or type(causes[-1]).__name__}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
