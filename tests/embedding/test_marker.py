"""The guarantees that every interface gives for every dataset scheme."""

from dataclasses import replace
from itertools import cycle

import datasets
import pytest

import hf_dwm
from hf_dwm import InputError
from hf_dwm.data.rows import Replace, Row, compute_digest
from hf_dwm.embedding.marker import MAX_RECORDED_DIGESTS, MarkingTotals, compute_edit
from hf_dwm.keys.record import Copy
from hf_dwm.schemes.base import AlreadyMarkedError
from tests.support.data import get_image_files, make_dataset_from_files, make_synthetic_dataset
from tests.support.marking import (
    DATASET_SCHEMES,
    INTERFACES,
    find_edited_rows,
    mark_by_map,
    reencode_images,
)

# Each interface with the default scheme, and each other scheme with one interface.
cover_interfaces_and_schemes = pytest.mark.parametrize(
    ("dataset_key", "mark_rows"),
    [
        *((DATASET_SCHEMES[0], interface) for interface in INTERFACES),
        *zip(DATASET_SCHEMES[1:], cycle(INTERFACES)),
    ],
    indirect=True,
)


def concatenate_parts(*parts):
    return datasets.concatenate_datasets(list(parts))


def get_recipients(key):
    return [copy.recipient for copy in key.copies]


def test_every_interface_gives_the_same_copy_and_records_it(data, dataset_key, mark_rows):
    marked = mark_rows(data["train"], dataset_key, recipient="acme")
    assert get_recipients(dataset_key) == ["acme"]
    assert hf_dwm.trace(marked, dataset_key).recipient == "acme"
    expected = hf_dwm.watermark(data["train"], dataset_key, recipient="acme")
    assert get_image_files(marked) == get_image_files(expected)
    assert list(marked["label"]) == list(expected["label"])


@pytest.mark.parametrize("is_reencoded", [False, True])
@cover_interfaces_and_schemes
def test_copy_is_not_marked_for_a_second_recipient(data, dataset_key, mark_rows, is_reencoded):
    marked = hf_dwm.watermark(data["train"], dataset_key, recipient="first")
    with pytest.raises(AlreadyMarkedError):
        mark_rows(reencode_images(marked) if is_reencoded else marked, dataset_key, recipient="b")
    assert get_recipients(dataset_key) == ["first"]


def test_copy_is_not_marked_again_for_its_own_recipient(data, dataset_key):
    marked = reencode_images(hf_dwm.watermark(data["train"], dataset_key))
    with pytest.raises(AlreadyMarkedError):
        hf_dwm.watermark(marked, dataset_key)


@pytest.mark.parametrize("scheme", ["filter", "filter+holdout", "neutral", "holdout"])
def test_copy_is_recognized_without_its_record(data, get_key, scheme, tmp_path):
    key = get_key(scheme)
    backup = tmp_path / "backup.key"
    backup.write_bytes(key.path.read_bytes())
    marked = hf_dwm.watermark(data["train"], key, recipient="first")
    with pytest.raises(AlreadyMarkedError):
        mark_by_map(marked, hf_dwm.Key.load(backup), recipient="second")


@cover_interfaces_and_schemes
def test_resized_rows_are_marked_or_rejected(data, dataset_key, mark_rows):
    resized = reencode_images(data["train"], side=24)
    if dataset_key.design.describe_test().test == "sign":
        assert len(find_edited_rows(resized, mark_rows(resized, dataset_key))) >= 24
    else:
        with pytest.raises(InputError, match="resized or re-encoded"):
            mark_rows(resized, dataset_key)
        assert not dataset_key.copies


@pytest.mark.parametrize("scheme", ["neutral", "holdout"])
def test_unrelated_rows_are_rejected_and_record_nothing(get_key, scheme, mark_rows):
    key = get_key(scheme)
    with pytest.raises(InputError, match=r"made for other data|too few"):
        mark_rows(make_synthetic_dataset(20, seed=7), key)
    assert not key.copies


def test_default_scheme_marks_unrelated_rows(key, mark_rows):
    rows = make_synthetic_dataset(100, seed=7)
    assert 10 < len(find_edited_rows(rows, mark_rows(rows, key))) < 50


def test_recipient_names_that_differ_only_in_case_are_rejected(data, key):
    transform = hf_dwm.WatermarkTransform(key, recipient="Acme")
    hf_dwm.watermark(data["train"], key, recipient="acme")
    with pytest.raises(InputError, match="only in case"):
        data["train"].to_iterable_dataset().decode(False).map(transform).take(1).to_list()
    assert get_recipients(key) == ["acme"]


def test_duplicates_in_the_training_split_are_edited_alike(data, dataset_key):
    train = data["train"]
    marked = get_image_files(hf_dwm.watermark(train, dataset_key))
    assert (
        get_image_files(hf_dwm.watermark(concatenate_parts(train, train), dataset_key))
        == 2 * marked
    )


def test_row_with_a_duplicate_in_another_split_stays_unchanged(data, dataset_key):
    train = data["train"]
    first, *others = find_edited_rows(train, hf_dwm.watermark(train, dataset_key))
    splits = datasets.DatasetDict(train=train, test=train.select([first]))
    assert find_edited_rows(train, hf_dwm.watermark(splits, dataset_key)["train"]) == others


@cover_interfaces_and_schemes
def test_excluded_rows_stay_untouched(data, dataset_key, mark_rows):
    train = data["train"]
    edited = find_edited_rows(train, hf_dwm.watermark(train, dataset_key))
    marked = mark_rows(train, dataset_key, exclude=[f"{edited[-1]}.png", "?.png"])
    assert find_edited_rows(train, marked) == [index for index in edited[:-1] if index > 9]


def test_exclusion_that_matches_nothing_is_rejected(data, key, mark_rows):
    with pytest.raises(InputError, match=r"'1\.jpg' matches no image"):
        mark_rows(data["train"], key, exclude=["1.png", "1.jpg"])
    with pytest.raises(InputError, match="`exclude`"):
        mark_rows(data["train"], key, exclude="1.png")


@pytest.mark.parametrize("scheme", ["filter", "neutral"])
def test_subset_keeps_its_edits_and_logs_the_remaining_evidence(data, get_key, scheme, caplog):
    train, key = data["train"], get_key(scheme)
    fully_marked = hf_dwm.watermark(train, key)
    removed = find_edited_rows(train, fully_marked)[::4]
    indices = sorted(set(range(320)) - set(removed))
    caplog.clear()
    subset = hf_dwm.watermark(train.select(indices), key)
    assert get_image_files(subset) == get_image_files(fully_marked.select(indices))
    assert "has 75% of the evidence" in caplog.text


def test_holdout_pair_is_evidence_unless_its_withheld_row_is_released(data, get_key, caplog):
    train, key = data["train"], get_key("holdout")
    withheld = find_edited_rows(train, hf_dwm.watermark(train, key))
    hf_dwm.watermark(train.select(sorted(set(range(320)) - set(withheld[:6]))), key)
    assert "of the evidence" not in caplog.text
    hf_dwm.watermark(train, key, exclude=[f"{index}.png" for index in withheld[:6]])
    assert "has 75% of the evidence" in caplog.text


def test_missing_carriers_are_named_and_tolerated_while_enough_remain(data, trigger_key, caplog):
    train = data["train"]
    carriers = find_edited_rows(train, hf_dwm.watermark(train, trigger_key))

    def remove_carriers(count):
        return train.select(sorted(set(range(320)) - set(carriers[:count])))

    assert len(find_edited_rows(train, hf_dwm.watermark(remove_carriers(1), trigger_key))) == 24
    assert compute_digest(get_image_files(train)[carriers[0]]).hex() in caplog.text
    with pytest.raises(InputError, match="Only 4 of the 24 carriers"):
        hf_dwm.watermark(remove_carriers(20), trigger_key)


def test_near_duplicates_of_a_few_removed_carriers_are_not_taken_for_a_copy(data, trigger_key):
    train = data["train"]
    carriers = find_edited_rows(train, hf_dwm.watermark(train, trigger_key))[:4]
    others = train.select(sorted(set(range(320)) - set(carriers)))
    rows = concatenate_parts(others, reencode_images(train.select(carriers)))
    assert len(find_edited_rows(rows, hf_dwm.watermark(rows, trigger_key))) == 20


def test_new_rows_add_carriers_to_the_old_ones(data, trigger_key):
    train, added = data["train"], make_synthetic_dataset(160, seed=8)
    old_carriers = find_edited_rows(train, hf_dwm.watermark(train, trigger_key))
    rows = concatenate_parts(train, added)
    marked = hf_dwm.watermark(rows, trigger_key, new_rows=True)
    carriers = find_edited_rows(rows, marked)
    assert set(old_carriers) < set(carriers) and len(carriers) == 24 + 12
    assert hf_dwm.trace(marked, trigger_key).verdict == "detected"


def test_new_rows_alone_are_marked_at_the_original_rate_and_only_once(trigger_key):
    added = make_synthetic_dataset(160, seed=8)
    marked = hf_dwm.watermark(added, trigger_key, new_rows=True)
    assert len(find_edited_rows(added, marked)) == 12
    with pytest.raises(AlreadyMarkedError):
        hf_dwm.watermark(marked, trigger_key, new_rows=True)


def test_default_scheme_marks_old_and_new_rows_only_once(data, key):
    train, added = data["train"], make_synthetic_dataset(160, seed=8)
    old = get_image_files(hf_dwm.watermark(train, key))
    marked = hf_dwm.watermark(concatenate_parts(train, added), key, new_rows=True)
    assert get_image_files(marked)[:320] == old and len(find_edited_rows(added, marked)) > 16
    with pytest.raises(AlreadyMarkedError):
        hf_dwm.watermark(marked.skip(320), key, new_rows=True)


def test_unreadable_rows_pass_unchanged(data, key, mark_rows):
    files = [b"not an image %d" % index for index in range(20)]
    rows = concatenate_parts(data["train"], make_dataset_from_files(files, [0, 1, 2, 3] * 5))
    assert get_image_files(mark_rows(rows, key))[-20:] == files


def test_recorded_sample_is_bounded_and_independent_of_order():
    digests = [compute_digest(b"%d" % index) for index in range(5 * MAX_RECORDED_DIGESTS)]
    totals = MarkingTotals()
    for digest in reversed(digests):
        totals.add_digests([digest])
        assert len(totals.marked_digests) <= 2 * MAX_RECORDED_DIGESTS
    assert totals.sample_digests() == sorted(digests)[:MAX_RECORDED_DIGESTS]


def test_only_verified_and_changed_files_are_accepted_from_an_editor(
    data, trigger_key, monkeypatch
):
    editor = trigger_key.scheme.create_row_editor(
        trigger_key.design, trigger_key.state, trigger_key.draw_assignment(Copy())
    )
    rows = (Row(file, None) for file in get_image_files(data["train"]))
    row, edit = next(
        (row, edit) for row in rows if isinstance(edit := editor.edit_row(row), Replace)
    )
    monkeypatch.setattr(editor, "edit_row", lambda row: replace(edit, data=row.data))
    assert compute_edit(editor, row).reason == "unchanged by the watermark"
    monkeypatch.setattr(editor, "edit_row", lambda row: Replace(b"unverified"))
    with pytest.raises(TypeError, match="Perturb"):
        compute_edit(editor, row)
