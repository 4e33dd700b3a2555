"""The record of copies, through backups, restores and concurrent marking."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hf_dwm
from hf_dwm import Copy, InputError, Key
from tests.support.data import make_marked_classifier, predict_unmarked, save_key_with_secret

VERSION_1_DIRECTORY = Path(__file__).parents[1] / "fixtures/version-1/generated/committed"


@pytest.fixture
def version_1_path(tmp_path):
    return Path(shutil.copytree(VERSION_1_DIRECTORY, tmp_path / "old")) / "owner.key"


def test_saving_a_backup_keeps_the_key_path(key, data, tmp_path):
    original_path = key.path
    key.save(backup_path := tmp_path / "backup" / "k.key")
    hf_dwm.watermark(data, key, recipient="acme")
    suspect = make_marked_classifier(key, Copy(recipient="acme"))
    assert key.path == original_path
    for path in (original_path, backup_path):
        assert hf_dwm.verify(suspect, Key.load(path)).recipient == "acme"


def test_key_file_alone_is_the_whole_backup(key, tmp_path):
    key.commit("beacon round 9", "acme")
    copy = key.restore_copy("acme", nonce_source="beacon round 9", nonce="77")
    backup = Key.load(shutil.copy(key.path, tmp_path / "elsewhere.key"))
    assert hf_dwm.verify(make_marked_classifier(key, copy), backup).recipient == "acme"
    with pytest.raises(InputError, match="another nonce"):
        backup.resolve_copy("acme", "78")


def test_outdated_backup_is_inconclusive_until_it_is_restored(key, data, tmp_path):
    backup = Key.load(shutil.copy(key.path, tmp_path / "backup.key"))
    commitment = key.commit("beacon round 9", "acme")
    marked = hf_dwm.watermark(data, key, recipient="acme", nonce="77")
    suspect = make_marked_classifier(key, key.copies[0])
    for result in (hf_dwm.verify(suspect, backup), hf_dwm.trace(marked, backup)):
        assert result.verdict == "inconclusive" and "hf-dwm restore" in result.reason
    details = {"nonce_source": "beacon round 9", "nonce": "77", "commitment": commitment}
    with pytest.raises(InputError, match="spelling"):
        backup.restore_copy("acne", **details)
    backup.restore_copy("acme", **details)
    assert (
        hf_dwm.verify(suspect, backup).recipient == hf_dwm.trace(marked, backup).recipient == "acme"
    )


def test_version_1_key_without_its_copies_file_is_inconclusive(version_1_path, tmp_path):
    complete = Key.load(version_1_path)
    suspect = make_marked_classifier(complete, complete.resolve_copy("acme"))
    copies_path = shutil.move(f"{version_1_path}.copies.json", tmp_path / "found.json")
    key = Key.load(version_1_path)
    assert hf_dwm.verify(suspect, key).verdict == "inconclusive"
    key.restore_record(copies_path)
    assert hf_dwm.verify(suspect, Key.load(version_1_path)).recipient == "acme"


def test_recording_moves_a_version_1_record_into_the_key_file(version_1_path):
    key = Key.load(version_1_path)
    before = key.get_info()["copies"]
    key.restore_copy("new")
    Path(f"{version_1_path}.copies.json").unlink()
    assert Key.load(version_1_path).get_info()["copies"][:-1] == before


def test_record_of_another_key_is_rejected(key, version_1_path, tmp_path):
    other = save_key_with_secret(key, tmp_path / "other.key", secret=bytes(32))
    for path in (other.path, f"{version_1_path}.copies.json"):
        with pytest.raises(InputError, match="another key"):
            key.restore_record(path)


def test_unlisted_recipient_gets_no_draw_and_no_query(key):
    key.restore_copy("acme")
    key.commit("beacon round 9", "pending")
    for recipient in ("stranger", "pending"):
        with pytest.raises(InputError, match="records no marked copy"):
            hf_dwm.verify(lambda images: pytest.fail("queried"), key, recipient=recipient)


def test_copies_that_all_await_a_nonce_give_no_verdict(key):
    key.commit("beacon round 9")
    with pytest.raises(InputError, match="awaits its nonce"):
        hf_dwm.verify(predict_unmarked, key)


def test_unsaved_key_reaches_the_disk_before_marking(key, data, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DWM_HOME", str(tmp_path / "home"))
    unsaved = key.with_new_secret()
    hf_dwm.watermark(data, unsaved, recipient="acme")
    (path,) = (tmp_path / "home").glob("*.key")
    unsaved.save(tmp_path / "chosen.key")
    unsaved.restore_copy("later")
    for saved in (Key.load(path), Key.load(tmp_path / "chosen.key")):
        assert saved.fingerprint == unsaved.fingerprint
        assert [copy.recipient for copy in saved.copies] == ["acme", "later"]


def test_concurrent_recording_loses_no_recipient(key):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: Key.load(key.path).restore_copy(f"r{number}"), range(12)))
    assert len(key.copies) == 12


def test_spellings_of_one_name_are_one_recipient_or_an_error(key):
    assert key.restore_copy("Café") == key.resolve_copy("Cafe\u0301 ")
    for record_name in (key.resolve_copy, key.restore_copy, lambda name: key.commit(None, name)):
        with pytest.raises(InputError, match="only in case"):
            record_name("CAFÉ")
    with pytest.raises(InputError, match="printable"):
        key.resolve_copy("two\nlines")


def test_each_recipient_has_one_draw(key):
    commitment = key.commit("beacon round 9", "acme")
    assert key.commit("beacon round 9", "acme") == commitment
    with pytest.raises(InputError, match="Pass that nonce"):
        key.resolve_copy("acme")
    key.create_recorder(copy := key.resolve_copy("acme", "1234")).record_copy()
    assert key.resolve_copy("acme") == copy and key.compute_commitment(copy) == commitment
    assert repr(key.draw_assignment(copy)) != repr(key.draw_assignment(Copy(recipient="acme")))
    with pytest.raises(InputError, match="another nonce"):
        key.resolve_copy("acme", "5678")
    with pytest.raises(InputError, match="already recorded"):
        key.commit("beacon round 10", "acme")
    with pytest.raises(InputError, match="earlier commitment"):
        key.resolve_copy("other", "1234")
