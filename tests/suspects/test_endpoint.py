import base64
import gzip
import io
import threading
import time

import pytest
from PIL import Image
from transformers import pipeline

from hf_dwm import Endpoint, InputError
from hf_dwm.suspects.outputs import Failure, Reply
from tests.support.servers import EndpointServer
from tests.support.suspects import assert_close, query_outputs, query_scores

IMAGES = [Image.new("L", (4, 4), index) for index in range(12)]
REPLIES = [Reply((str(index),), (1.0,)) for index in range(len(IMAGES))]


def classify_by_pixel(image, **_):
    return [{"label": str(image.getpixel((0, 0))), "score": 1.0}]


def respond_to(request_indices, *response):
    def intercept_request(handler, index):
        if index in request_indices:
            handler.send_reply(*response)
        return index in request_indices

    return intercept_request


def close_connection(handler, index):
    handler.close_connection = index in (3, 9)
    return handler.close_connection


def query_server(server, images=IMAGES, **options):
    with server.serve_requests() as url:
        return query_outputs(Endpoint(url, **{"rate": 1000} | options), images)


def test_endpoint_returns_local_scores_for_lossless_images(saved_model, images, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_owner_token")
    server = EndpointServer(pipeline("image-classification", str(saved_model.folder)))
    with server.serve_requests() as url:
        scores = query_scores(Endpoint(url, concurrency=1), images)
    assert_close(scores, query_scores(saved_model.folder, images))
    for (headers, body), image in zip(server.requests, images, strict=True):
        assert "hf_owner_token" not in str(headers) and "Authorization" not in headers
        assert Image.open(io.BytesIO(base64.b64decode(body["inputs"]))).tobytes() == image.tobytes()


def test_concurrency_is_reached_and_not_exceeded():
    barrier = threading.Barrier(3, timeout=30)

    def wait_for_three_requests(_, index):
        if 1 <= index <= 3:
            barrier.wait()

    server = EndpointServer(classify_by_pixel, wait_for_three_requests)
    assert query_server(server, concurrency=3) == REPLIES
    assert server.max_active_count == 3


def test_token_is_sent_but_not_disclosed():
    error = {"error": "given_token and in%2Bquery (in+query) are invalid"}
    server = EndpointServer(classify_by_pixel, respond_to({0}, 400, error))
    with server.serve_requests() as url:
        endpoint = Endpoint(f"{url}/?key=in%2Bquery", token="given_token")
        (failure,) = query_outputs(endpoint, IMAGES[:1])
    assert server.requests[0][0]["Authorization"] == "Bearer given_token"
    assert "*** and *** (***) are invalid" in failure.reason
    text = repr(endpoint) + endpoint.identity.model_dump_json()
    assert "given_token" not in text and "query" not in text


def test_token_requires_https_or_loopback():
    with pytest.raises(InputError, match="unencrypted"):
        Endpoint("http://suspect.invalid", token="given_token").url  # noqa: B018


def test_named_endpoint_receives_no_token(hub):
    server = EndpointServer(classify_by_pixel)
    with server.serve_requests() as url:
        hub.endpoints["/endpoint/me/mine"] = {
            "name": "mine",
            "type": "public",
            "model": {
                "repository": "me/model",
                "framework": "pytorch",
                "revision": "0",
                "task": "image-classification",
            },
            "status": {
                "state": "running",
                "url": url,
                "createdAt": "2027-01-01T00:00:00.000Z",
                "updatedAt": "2027-01-01T00:00:00.000Z",
            },
            "healthRoute": "/health",
        }
        assert query_outputs("endpoint:me/mine", IMAGES) == REPLIES
    assert not any("Authorization" in headers for headers, _ in server.requests)


@pytest.mark.parametrize(
    ("intercept", "retry_count"),
    [
        (respond_to(range(5), 503), 5),
        (respond_to((4, 8), 500), 2),
        (respond_to((7,), 429, b"", {"Retry-After": "soon"}), 1),
        (close_connection, 2),
    ],
    ids=["cold start", "server errors", "rate limit", "disconnects"],
)
def test_endpoint_retries_transient_errors(intercept, retry_count):
    server = EndpointServer(classify_by_pixel, intercept)
    assert query_server(server) == REPLIES
    assert len(server.requests) == len(IMAGES) + retry_count


def test_endpoint_retries_after_timeout():
    is_finished = threading.Event()
    server = EndpointServer(classify_by_pixel, lambda _, index: index == 2 and is_finished.wait())
    try:
        assert query_server(server, timeout=1, concurrency=2) == REPLIES
    finally:
        is_finished.set()


def test_retry_after_and_rate_delay_requests():
    request_times = []
    limit_rate = respond_to({1}, 429, b"", {"Retry-After": "1"})

    def record_time(handler, index):
        request_times.append(time.monotonic())
        return limit_rate(handler, index)

    query_server(EndpointServer(classify_by_pixel, record_time), concurrency=1, rate=20)
    assert request_times[2] - request_times[1] >= 1
    assert request_times[-1] - request_times[1] >= 1 + (len(IMAGES) - 2) / 20


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ((200, b"[" + b" " * (5 << 20) + b"]"), "larger than 4 MiB"),
        ((200, gzip.compress(b"[]"), {"Content-Encoding": "gzip"}), "not JSON"),
        ((200, b"[" * 100_000), "not JSON"),
        ((200, b'[{"label": "a", "score": NaN}]'), "finite"),
        ((200, {"error": "overloaded"}), "'overloaded'"),
        ((400, {"error": "bad image"}), "HTTP 400 Bad Request: 'bad image'"),
        ((400, {"error": {"message": "nested"}}), "'nested'"),
        ((413, b"too large"), "'too large'"),
        ((400, {"error": "\x1b[2J\n\u202e"}), r"'\x1b[2J\n\u202e'"),
        ((400, b"x" * (1 << 20)), "'" + "x" * 200 + "...'"),
        ((500, {"error": "out of memory"}), "'out of memory'"),
    ],
    ids=range(11),
)
def test_invalid_reply_is_failure_with_cause(response, reason):
    server = EndpointServer(classify_by_pixel, respond_to(range(10), *response))
    (failure,) = query_server(server, IMAGES[:1])
    assert isinstance(failure, Failure) and reason in failure.reason


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((307, b"", {"Location": "/elsewhere"}), "redirects"),
        ((401,), "`token`"),
        ((402, {"error": "No credits"}), "Payment Required: 'No credits'. Add credit"),
        ((404,), "path of the URL"),
        ((429, b"", {"Retry-After": "86400"}), "Retry-After of 86400 s"),
    ],
)
def test_permanent_error_stops_after_first_request(response, message):
    server = EndpointServer(classify_by_pixel, respond_to(range(100), *response))
    with pytest.raises(InputError, match=message):
        query_server(server)
    assert len(server.requests) == 1


def test_completed_replies_are_yielded_before_permanent_error():
    server = EndpointServer(classify_by_pixel, respond_to({6}, 403))
    answers = []
    with server.serve_requests() as url, pytest.raises(InputError, match="403"):
        answers.extend(Endpoint(url, concurrency=4, rate=1000).answer_queries(enumerate(IMAGES)))
    assert sum(isinstance(output, Reply) for _, output in answers) == server.reply_count >= 6


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": float("inf")},
        {"rate": 0},
        {"rate": "5"},
        {"concurrency": 65},
        {"cold_start": -1},
        {"token": "two words"},
        {"output_type": "features"},
    ],
)
def test_invalid_argument_is_named(options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}` must be"):
        Endpoint("http://127.0.0.1", **options)
