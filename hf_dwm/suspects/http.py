"""Posting JSON to an untrusted server, with rate limiting, retries, and time and size limits."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2
import tenacity

from hf_dwm.errors import InputError
from hf_dwm.suspects.outputs import Failure

MAX_ERROR_BYTES = 64 << 10
MAX_ERROR_LENGTH = 200
MAX_RETRY_AFTER_SECONDS = 300.0
MAX_ATTEMPTS = 5
MIN_QUERY_CREDENTIAL_LENGTH = 6
COLD_START_STATUSES = (502, 503)
ERROR_FIELDS = ("error", "detail", "message")
# The statuses that no retry and no other image can change.
REMEDY_BY_STATUS = {
    401: "Pass a `token` that is valid for this endpoint.",
    402: "Add credit or a payment method to the account, and run the command again.",
    403: "Pass a `token` that has access to this endpoint.",
    404: "Check the path of the URL.",
    405: "Check the path of the URL.",
}


@dataclass(frozen=True)
class RequestLimits:
    """The limits of a `JsonClient`. Times are in seconds."""

    concurrency: int
    requests_per_second: float
    timeout: float
    cold_start_timeout: float
    max_reply_bytes: int


class _TransientError(Exception):
    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


class JsonClient:
    """A thread-safe client for one URL. Setting `stop_event` ends all waits and retries.

    Args:
        url: Where requests are posted.
        name: The URL without credentials, for messages.
        token: A bearer token.
        limits: The limits on requests and replies.
    """

    def __init__(self, url: str, name: str, token: str | None, limits: RequestLimits) -> None:
        self._url = url
        self._name = name
        self._limits = limits
        headers = {"Accept": "application/json", "Accept-Encoding": "identity"}
        query = urlsplit(url).query
        values = [value for _, value in parse_qsl(query)]
        values += [field.partition("=")[2] or field for field in query.split("&")]
        self._credentials = [value for value in values if len(value) >= MIN_QUERY_CREDENTIAL_LENGTH]
        if token:
            headers["Authorization"] = f"Bearer {token}"
            self._credentials.append(token)
        self.session = httpx2.Client(
            headers=headers,
            timeout=limits.timeout,
            follow_redirects=False,
            limits=httpx2.Limits(max_keepalive_connections=limits.concurrency),
        )
        self.stop_event = threading.Event()
        self._lock = threading.Lock()
        self._next_request_time = 0.0

    def post_json(self, body: object, is_first: bool) -> Any:
        """Return the decoded reply or a `Failure`. The first request waits for a cold start.

        Raises:
            InputError: The server is unreachable, or rejects all requests.
        """

        def should_stop(state: tenacity.RetryCallState) -> bool:
            assert state.outcome
            status = getattr(state.outcome.exception(), "status", None)
            retry_until_timeout = status == 429 or (is_first and status in COLD_START_STATUSES)
            elapsed = state.seconds_since_start or 0
            if retry_until_timeout and elapsed < self._limits.cold_start_timeout:
                return self.stop_event.is_set()
            return self.stop_event.is_set() or state.attempt_number >= MAX_ATTEMPTS

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TransientError),
            stop=should_stop,
            wait=tenacity.wait_exponential(0.1, max=10) + tenacity.wait_random(0, 0.05),
            sleep=tenacity.sleep_using_event(self.stop_event),
            reraise=True,
        )
        try:
            return retrying(self._send_request, body)
        except _TransientError as error:
            if is_first and isinstance(error.__cause__, httpx2.ConnectError):
                raise InputError(
                    f"Can't connect to {self._name} ({self._quote_text(str(error.__cause__))}). "
                    "Check the URL and the network."
                ) from None
            return Failure(str(error))

    def _send_request(self, body: object) -> Any:
        self._wait_for_rate_limit()
        deadline = time.monotonic() + self._limits.timeout
        max_bytes = self._limits.max_reply_bytes
        try:
            with self.session.stream("POST", self._url, json=body) as response:
                if response.status_code != 200:
                    return self._handle_error_status(response, deadline)
                content = _read_body(response, max_bytes, deadline)
        except httpx2.TransportError as error:
            raise _TransientError(f"a request failed with {type(error).__name__}") from error
        if len(content) > max_bytes:
            return Failure(f"a reply was larger than {max_bytes >> 20} MiB")
        try:
            reply = json.loads(content)
        except ValueError, RecursionError:
            return Failure("a reply was not JSON")
        if isinstance(reply, dict) and "label" not in reply and (text := _find_error_text(reply)):
            return Failure(f"it returned the error {self._quote_text(text)}")
        return reply

    def _handle_error_status(self, response: httpx2.Response, deadline: float) -> Failure:
        status = response.status_code
        if 300 <= status < 400:
            raise InputError(
                f"{self._name} redirects, and redirects are not followed. Pass the final URL."
            )
        description = f"HTTP {status}"
        with suppress(ValueError):
            description += f" {HTTPStatus(status).phrase}"
        if text := _read_error_text(response, deadline):
            description += f": {self._quote_text(text)}"
        if status in REMEDY_BY_STATUS:
            raise InputError(f"{self._name} returned {description}. {REMEDY_BY_STATUS[status]}")
        if status not in (408, 429) and status < 500:
            return Failure(f"it returned {description}")
        delay = _parse_retry_after(response.headers.get("Retry-After", "0"))
        if delay > MAX_RETRY_AFTER_SECONDS:
            raise InputError(
                f"{self._name} returned {description}, with a Retry-After of {delay:.0f} s. Run "
                "the command again after that time."
            )
        with self._lock:  # The delay applies to all threads.
            self._next_request_time = max(self._next_request_time, time.monotonic() + delay)
        raise _TransientError(f"it returned {description}", status)

    def _quote_text(self, text: str) -> str:
        """Redact credentials, which a server may echo, truncate, and escape control characters."""
        for credential in sorted(self._credentials, key=len, reverse=True):
            text = text.replace(credential, "***")
        return repr(text[:MAX_ERROR_LENGTH] + ("..." if len(text) > MAX_ERROR_LENGTH else ""))

    def _wait_for_rate_limit(self) -> None:
        while not self.stop_event.is_set():
            with self._lock:
                now = time.monotonic()
                if (delay := self._next_request_time - now) <= 0:
                    self._next_request_time = now + 1 / self._limits.requests_per_second
                    return
            self.stop_event.wait(delay)
        raise _TransientError("the run was stopped")


def _read_body(response: httpx2.Response, max_bytes: int, deadline: float) -> bytearray:
    """Read until the end or past `max_bytes`, without decompression, which has no size limit."""
    content = bytearray()
    for chunk in response.iter_raw():
        content += chunk
        if len(content) > max_bytes:
            break
        if time.monotonic() > deadline:
            raise httpx2.ReadTimeout("the reply was not complete within the timeout")
    return content


def _read_error_text(response: httpx2.Response, deadline: float) -> str:
    try:
        text = _read_body(response, MAX_ERROR_BYTES, deadline).decode(errors="replace").strip()
    except httpx2.TransportError:
        return ""
    with suppress(ValueError, RecursionError):
        return _find_error_text(json.loads(text)) or text
    return text


def _find_error_text(value: Any) -> str:
    """Return the text in `{"error": text}`, also if it is nested or in a list."""
    while isinstance(value, dict | list) and value:
        candidates = value if isinstance(value, list) else map(value.get, ERROR_FIELDS)
        value = next(filter(None, candidates), None)
    return value if isinstance(value, str) else ""


def _parse_retry_after(header: str) -> float:
    """Return the delay in seconds. The header holds either seconds or a date."""
    try:
        if header.replace(".", "", 1).isdecimal():
            return float(header)
        return parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError, OverflowError:
        return 0.0
