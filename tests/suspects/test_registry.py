import sys
from types import SimpleNamespace

import pytest

from hf_dwm import InputError
from hf_dwm.suspects.base import Suspect, SuspectIdentity
from hf_dwm.suspects.outputs import Reply
from hf_dwm.suspects.registry import check_suspect
from tests.support.servers import EndpointServer
from tests.support.suspects import create_adapter, query_outputs


class ConstantSuspect:
    identity = SuspectIdentity(kind="custom", name="constant")
    journal_name = None
    output_type = "classes"

    def answer_queries(self, queries):
        return ((index, Reply(("ash",))) for index, _ in queries)


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_protocol_implementation_is_used_unchanged():
    suspect = ConstantSuspect()
    check_suspect(suspect)
    assert isinstance(suspect, Suspect) and create_adapter(suspect) is suspect
    with pytest.raises(InputError, match="declares 'classes'"):
        create_adapter(suspect, output_type="embedding")


@pytest.mark.parametrize(
    ("suspect", "message"),
    [
        ("./missing", "does not exist"),
        ("missing.onnx", "does not exist"),
        (".", "neither model.safetensors nor pytorch_model.bin"),
        (__file__, "single file"),
        ("http://", "URL is invalid"),
        ("http://127.0.0.1:port", "URL is invalid"),
        ("http://127.0.0.1/a\x00", "URL is invalid"),
        ("http://user:password@127.0.0.1", "credentials"),
        ("missing_module:classify", "Can't import"),
        ("json:missing", "Can't import"),
        ("math:pi", "is a float"),
        (3, "can't be a suspect"),
        (SimpleNamespace(answer_queries=print), "identity, journal_name, output_type"),
    ],
)
@pytest.mark.parametrize("function", [check_suspect, create_adapter])
def test_invalid_suspect_is_rejected(suspect, message, function):
    with pytest.raises(InputError, match=message):
        function(suspect)


def test_check_suspect_reads_no_weights_and_sends_no_query(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_text("corrupt")
    server = EndpointServer(pytest.fail)
    with server.serve_requests() as url:
        for suspect in (tmp_path, url, pytest.fail):
            check_suspect(suspect)
    assert not server.requests


def test_journal_name_depends_on_function_source_and_output_type(tmp_path, images):
    path = tmp_path / "registry_test_api.py"
    path.write_text("def classify(images): return ['ash'] * len(images)")
    name = "registry_test_api:classify"
    assert query_outputs(name, images) == [Reply(("ash",))] * len(images)
    adapters = [create_adapter(name), create_adapter(name, output_type="embedding")]
    path.write_text("def classify(images): return ['elm'] * len(images)")
    assert len({adapter.journal_name for adapter in [*adapters, create_adapter(name)]}) == 3
    del sys.modules["registry_test_api"]
