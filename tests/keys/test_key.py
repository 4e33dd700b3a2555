import pickle
import stat

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hf_dwm import InputError, Key
from hf_dwm.serialization import container
from tests.support.data import CLASSES, save_key_with_secret


def test_key_file_is_private_also_after_recording(key):
    key.restore_copy("acme")
    assert stat.S_IMODE(key.path.stat().st_mode) == 0o600
    assert b"hf_dwm_private" in key.path.read_bytes()[:256]


def test_save_overwrites_no_other_file(key, tmp_path):
    (notes_path := tmp_path / "notes.txt").write_text("notes")
    for path in (key.path, notes_path):
        before = path.read_bytes()
        with pytest.raises(InputError, match="never overwritten"):
            save_key_with_secret(key, path, secret=bytes(32))
        assert path.read_bytes() == before


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.floats(0, 1, exclude_max=True), st.booleans(), st.booleans())
def test_damaged_key_raises_input_error(key, tmp_path, offset, is_in_header, is_truncated):
    content = bytearray(key.path.read_bytes())
    position = int(offset * (800 if is_in_header else len(content)))
    content[position] ^= 0x10
    (tmp_path / "damaged").write_bytes(content[:position] if is_truncated else content)
    with pytest.raises(InputError):
        Key.load(tmp_path / "damaged")


def test_later_format_version_asks_for_an_upgrade(key, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", container.FORMAT_VERSION + 1)
        key.save(tmp_path / "later")
    with pytest.raises(InputError, match="Upgrade"):
        Key.load(tmp_path / "later")


def test_displays_describe_the_key_without_its_secret(key):
    assert key.classes == tuple(CLASSES)
    for text in (repr(key), key._repr_html_(), repr(key.get_info())):
        assert "filter" in text and key.content.secret.hex() not in text
    with pytest.raises(InputError, match="pickled"):
        pickle.dumps(key)
