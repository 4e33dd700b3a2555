"""The package's readers give an InputError or the right result on damaged and forged input."""

import json
import math
import resource
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_dwm
from hf_dwm.serialization.container import Payload, pack_container, read_container
from hf_dwm.suspects.outputs import Failure, Reply, parse_reply
from hf_dwm.verification.journal import Journal

FIXTURES = Path(__file__).parent / "fixtures" / "version-1"
WORDS = st.sampled_from(["label", "score", "marks", "targets"]) | st.text(max_size=4)
SCALARS = st.none() | st.booleans() | st.integers() | WORDS
FINITE = st.floats(allow_nan=False, allow_infinity=False)


def generate_json_values(floats):
    return st.recursive(
        SCALARS | floats,
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(WORDS, inner, max_size=3),
        max_leaves=8,
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@pytest.fixture(autouse=True)
def _limit_resources():
    """Limit memory and time, so that an unchecked length or an endless loop fails the test."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, limits[1]))
    handler = signal.signal(signal.SIGVTALRM, lambda *_: pytest.exit("A reader hangs.", 1))
    signal.setitimer(signal.ITIMER_VIRTUAL, 120)
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, handler)
    resource.setrlimit(resource.RLIMIT_AS, limits)


def restore_fixtures(directory):
    return Path(
        shutil.copytree(
            FIXTURES, directory, ignore=shutil.ignore_patterns("generated"), dirs_exist_ok=True
        )
    )


def damage_file(path, data):
    content = path.read_bytes()
    start = data.draw(st.integers(0, min(len(content), 2000)) | st.integers(0, len(content)))
    rest = content[start + data.draw(st.sampled_from([0, 1, 8, len(content)])) :]
    path.write_bytes(content[:start] + data.draw(st.binary(max_size=8)) + rest)


def replace_field(tree, data):
    name = data.draw(st.sampled_from(sorted(tree)))
    if isinstance(tree[name], dict) and tree[name] and data.draw(st.booleans()):
        replace_field(tree[name], data)
    else:
        tree[name] = data.draw(generate_json_values(FINITE))


@given(st.data())
def test_damaged_key_never_opens_as_another_key(directory, data):
    damage_file(restore_fixtures(directory) / "dataset.key", data)
    with suppress(hf_dwm.InputError):
        opened = hf_dwm.Key.load(directory / "dataset.key")
        assert opened.fingerprint == hf_dwm.Key.load(FIXTURES / "dataset.key").fingerprint


@given(st.data(), st.sampled_from(["report.json", "evidence.safetensors"]), st.booleans())
def test_altered_report_never_passes_with_another_p_value(directory, data, name, well_formed):
    stored = json.loads((FIXTURES / "report" / "report.json").read_text())
    path = restore_fixtures(directory) / "report" / name
    if not well_formed:
        damage_file(path, data)
    elif name == "report.json":
        replace_field(fields := json.loads(path.read_text()), data)
        path.write_text(json.dumps(fields))
    else:  # With a valid checksum, as in a forged file.
        header, tensors = read_container(path, "evidence")
        replace_field(header, data)
        path.write_bytes(pack_container("evidence", Payload(header, tensors)))
    with suppress(hf_dwm.InputError):
        result = hf_dwm.audit(path.parent, commitment=stored["commitment"], nonce="5f3a")
        assert not result.passed or result.p_value == stored["p_value"]


@given(
    st.lists(
        st.binary(max_size=20) | generate_json_values(st.floats()).map(json.dumps).map(str.encode)
    )
)
def test_journal_skips_malformed_lines(directory, lines):
    journal = Journal(directory / "journal")
    journal.path.write_bytes(b"\n".join(lines))
    journal.append_output(3, Reply(("ash",)))
    assert journal.read_outputs(8)[3] == Reply(("ash",))


@given(generate_json_values(st.floats()))
def test_parsed_reply_is_a_failure_or_has_labels_and_finite_scores(raw):
    reply = parse_reply(raw)
    if not isinstance(reply, Failure):
        assert reply.labels and all(isinstance(label, str) for label in reply.labels)
        assert all(map(math.isfinite, reply.scores or ()))
