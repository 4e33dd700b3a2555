"""An Inference Endpoint. `InferenceClient` is not used: it sends the user's token to any URL."""

import base64
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from numbers import Integral, Real
from typing import Any
from urllib.parse import urlsplit

import httpx2
import huggingface_hub

from hf_dwm.data.images import encode_image
from hf_dwm.errors import InputError, reraise_as_input_error
from hf_dwm.suspects.base import Answer, Query, SuspectIdentity
from hf_dwm.suspects.http import JsonClient, RequestLimits
from hf_dwm.suspects.outputs import (
    MAX_REPLY_LABELS,
    Failure,
    OutputParser,
    OutputType,
    check_output_type,
)

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
MAX_CONCURRENCY = 64
MAX_TIMEOUT_SECONDS = 3600
# A feature-extraction pipeline returns a vector for each token unless it is told to pool.
MAX_REPLY_BYTES = {"classes": 4 << 20, "embedding": 16 << 20}


@dataclass(frozen=True)
class Endpoint:
    """A suspect that is queried over HTTP.

    Args:
        address: A URL, or `endpoint:NAME` or `endpoint:NAMESPACE/NAME` for one of your own
            Inference Endpoints.
        token: A bearer token. No other credential is ever sent to the endpoint.
        concurrency: The maximum number of simultaneous requests, from 1 to 64.
        rate: The maximum number of requests per second.
        timeout: Seconds to wait for a reply, at most 3600.
        cold_start: Seconds to keep retrying an endpoint that is starting or rate limited.
        output_type: "embedding" for a feature-extraction endpoint.

    Raises:
        InputError: An argument is out of range.

    Example:
        >>> report = hf_dwm.verify(hf_dwm.Endpoint(url, token=token, rate=50), key)
    """

    address: str = field(repr=False)
    token: str | None = field(default=None, repr=False)
    concurrency: int = 8
    rate: float = 100.0
    timeout: float = 60.0
    cold_start: float = 600.0
    output_type: OutputType = "classes"

    def __post_init__(self) -> None:
        for name, number_type, is_valid, expected in (
            ("concurrency", Integral, lambda value: 1 <= value <= MAX_CONCURRENCY, "from 1 to 64"),
            ("rate", Real, lambda value: value > 0, "positive"),
            (
                "timeout",
                Real,
                lambda value: 0 < value <= MAX_TIMEOUT_SECONDS,
                "in (0, 3600]",
            ),
            ("cold_start", Real, lambda value: value >= 0, "at least 0"),
        ):
            value = getattr(self, name)
            if not (isinstance(value, number_type) and is_valid(value)):
                raise InputError(f"`{name}` must be {expected}, got {value!r}.")
        check_output_type(self.output_type)
        if self.token is not None and not (
            self.token.isascii() and self.token.isprintable() and self.token.split() == [self.token]
        ):
            raise InputError("`token` must be non-empty, printable ASCII without whitespace.")

    @cached_property
    def url(self) -> str:
        """The validated URL. An `endpoint:` address is looked up on the Hub."""
        url = self.address
        if url.lower().startswith("endpoint:"):
            namespace, _, name = url.partition(":")[2].rpartition("/")
            with reraise_as_input_error(
                f"Can't look up {url}", "Check the name and log in, or pass the URL."
            ):
                endpoint = huggingface_hub.get_inference_endpoint(name, namespace=namespace or None)
            if not (url := endpoint.url or ""):
                raise InputError(f"{self.address} has no URL yet. Start it, and try again.")
        with reraise_as_input_error("The endpoint's URL is invalid", "Pass https://HOST/PATH."):
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("expected an http or https URL with a host")
            httpx2.URL(url)
        if parts.username or parts.password:
            raise InputError("The endpoint's URL contains credentials. Pass them as `token`.")
        if self.token and parts.scheme == "http" and parts.hostname not in LOOPBACK_HOSTS:
            raise InputError("`token` would be sent unencrypted over http. Use an https URL.")
        return url

    @property
    def identity(self) -> SuspectIdentity:
        """The URL without its query string, which may hold a credential."""
        parts = urlsplit(self.url)._replace(query="", fragment="")
        return SuspectIdentity(kind="endpoint", name=parts.geturl())

    @property
    def journal_name(self) -> str:
        """The full URL and the output type."""
        return f"{self.url} {self.output_type}"

    def answer_queries(self, queries: Iterable[Query]) -> Iterator[Answer]:
        """Send one request for each query, up to `concurrency` at a time.

        Raises:
            InputError: The endpoint is unreachable, or rejects all requests.
        """
        remaining = iter(queries)
        limits = RequestLimits(
            self.concurrency,
            self.rate,
            self.timeout,
            self.cold_start,
            MAX_REPLY_BYTES[self.output_type],
        )
        client = JsonClient(self.url, self.identity.name, self.token, limits)
        send_query = partial(self._send_query, client, OutputParser(self.output_type))
        pending: set[Future[Answer]] = set()
        with client.session, ThreadPoolExecutor(self.concurrency) as executor:
            try:
                for query in islice(remaining, 1):  # No concurrency until the endpoint is up.
                    yield send_query(query, is_first=True)
                while True:
                    for query in islice(remaining, self.concurrency - len(pending)):
                        pending.add(executor.submit(send_query, query))
                    if not pending:
                        return
                    for future in wait(pending, return_when=FIRST_COMPLETED).done:
                        pending.remove(future)
                        yield future.result()
            except InputError, KeyboardInterrupt:
                client.stop_event.set()
                # In-flight requests are billed, so their answers must still reach the journal.
                yield from (future.result() for future in pending if not future.exception())
                raise
            finally:
                client.stop_event.set()

    def _send_query(
        self, client: JsonClient, parser: OutputParser, query: Query, is_first: bool = False
    ) -> Answer:
        index, image = query
        body: dict[str, Any] = {
            "inputs": base64.b64encode(encode_image(image, "PNG", compress_level=1)).decode()
        }
        if self.output_type == "classes":
            body["parameters"] = {"top_k": MAX_REPLY_LABELS, "function_to_apply": "none"}
        reply = client.post_json(body, is_first)
        if isinstance(reply, Failure):
            return index, reply
        is_batch = isinstance(reply, list) and len(reply) == 1 and isinstance(reply[0], list)
        return index, parser.parse_batch(reply if is_batch else [reply], 1)[0]
