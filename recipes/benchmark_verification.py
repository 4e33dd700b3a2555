"""Time `verify` beside `transformers.pipeline`, and beside a loop over `InferenceClient`."""

import argparse
import json
import threading
import time
import zlib
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from common import measure_medians, measure_seconds
from huggingface_hub import InferenceClient
from transformers import pipeline

import hf_dwm
from hf_dwm.data.images import encode_image

LATENCY_SECONDS = 0.05


class FixedLatencyHandler(BaseHTTPRequestHandler):
    """It runs no model, so that the latency is the same for both clients."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        label = zlib.crc32(self.rfile.read(int(self.headers["Content-Length"]))) % 10
        time.sleep(LATENCY_SECONDS)
        reply = json.dumps(
            [{"label": str((label + rank) % 10), "score": 0.5**rank} for rank in range(5)]
        ).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


def render_sent_queries(suspect, key):
    """Return as many queries as `verify` sends to `suspect`, which an interim analysis lowers."""
    query_count = hf_dwm.verify(suspect, key).queries
    return [image for _, image in key.design.render_queries(range(query_count))]


def benchmark_local_model(model, key, batch_sizes):
    """Both sides get the loaded model. Only `verify` also renders the queries and runs the test."""
    classifier = pipeline("image-classification", model)
    images = render_sent_queries(classifier, key)
    runs = {size: partial(classifier, images, batch_size=size) for size in batch_sizes}
    runs["verify"] = partial(hf_dwm.verify, classifier, key)
    seconds = measure_medians({name: partial(measure_seconds, run) for name, run in runs.items()})
    batch_size = min(batch_sizes, key=seconds.get)
    return {
        "queries": len(images),
        "verify": seconds["verify"],
        "pipeline": seconds[batch_size],
        "batch_size": batch_size,
    }


def benchmark_endpoint(key):
    with ThreadingHTTPServer(("127.0.0.1", 0), FixedLatencyHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        start_time = time.perf_counter()
        query_count = hf_dwm.verify(url, key).queries
        verify_seconds = time.perf_counter() - start_time
        client = InferenceClient(url, token="unused")
        images = [image for _, image in key.design.render_queries(range(query_count))]
        client_seconds = measure_seconds(
            lambda: [client.image_classification(encode_image(image, "PNG")) for image in images]
        )
        server.shutdown()
    return {"queries": query_count, "verify": verify_seconds, "inference_client": client_seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="Hub ids, directories, or the word endpoint")
    parser.add_argument("--key", required=True, help="for slow models, create it with --queries")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32, 128])
    arguments = parser.parse_args()
    key = hf_dwm.Key.load(arguments.key)
    for model in arguments.models:
        if model == "endpoint":
            result = benchmark_endpoint(key)
        else:
            result = benchmark_local_model(model, key, arguments.batch_sizes)
        print(json.dumps({"model": model, **result}), flush=True)


if __name__ == "__main__":
    main()
