"""Labels, consensus and agreement; copies and merging; writers that run together or are killed."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import roi_examples
from roi_examples import CENTRE_LPS, add_rois, create_small_scan, get_collection_state
from sklearn.metrics import cohen_kappa_score

import lungcad_core as lc
from lungcad_core.annotation.placement import RoiCropper
from lungcad_core.annotation.queues import ConsensusQueue, LabelQueue
from lungcad_core.annotation.vocabulary import ANSWERS

collection = roi_examples.collection


def add_labels(collection, roi_ids, **answers):
    with collection.transaction():
        for reader, patterns in answers.items():
            for roi_id, pattern in zip(roi_ids, patterns, strict=False):
                collection.label(roi_id, reader, pattern)


def test_consensus_needs_two_readers_who_all_agree(collection):
    roi_ids = add_rois(collection, 5)
    add_labels(collection, roi_ids, Anna=["normal", "normal", "normal", "ambiguous", "normal"])
    add_labels(collection, roi_ids, Ben=["Normal", "GGO", "normal", "ambiguous"], Cy=["normal", "normal", "emphysema"])
    collection.label(roi_ids[4], " anna. ", "normal")  # still Anna
    assert collection.consensus() == {roi_ids[0]: "normal", roi_ids[3]: "ambiguous"}
    assert collection.training_set().labels.tolist() == ["normal"]
    assert collection.labels("BEN")[roi_ids[1]] == "ground_glass"
    for reader, pattern, message in (("", "normal", "reader's name"), ("Anna", "fibrosis", "not a pattern")):
        with pytest.raises(lc.LungCADError, match=message):
            collection.label(roi_ids[0], reader, pattern)


def test_a_later_change_reopens_an_adjudication(collection):
    (roi_id,) = add_rois(collection, 1)
    add_labels(collection, [roi_id], A=["normal"], B=["reticular"])
    with pytest.raises(lc.LungCADError, match="No ROI has a consensus"):
        collection.training_set()
    collection.adjudicate(roi_id, "C", "honeycombing")
    collection.label(roi_id, "A", "normal")  # no change
    assert collection.consensus() == {roi_id: "honeycombing"}
    mistaken_entry = collection.label(roi_id, "A", "emphysema")
    assert collection.consensus() == {}
    collection.undo(mistaken_entry)
    assert collection.consensus() == {roi_id: "honeycombing"}
    collection.label(roi_id, "D", "normal")
    assert collection.consensus() == {}


def test_cohens_kappa_is_scikit_learns(collection):
    rng = np.random.default_rng(0)
    roi_ids = add_rois(collection, 120)
    first = rng.choice(ANSWERS[:7], len(roi_ids))
    second = np.where(rng.random(len(roi_ids)) < 0.7, first, rng.choice(ANSWERS[:3], len(roi_ids)))
    add_labels(collection, roi_ids, A=first, B=second)
    agreement = collection.agreement()
    assert (agreement.method, agreement.count, agreement.percent) == (
        "Cohen",
        120,
        pytest.approx(100 * (first == second).mean()),
    )
    assert agreement.kappa == pytest.approx(cohen_kappa_score(first, second))
    assert agreement.patterns["normal"].kappa == pytest.approx(cohen_kappa_score(first == "normal", second == "normal"))
    assert agreement.confusion["emphysema"]["normal"] == ((first == "emphysema") & (second == "normal")).sum() > 0
    observed_agreement = agreement.percent / 100
    expected_agreement = agreement.chance_percent / 100
    margin = 1.96 * np.sqrt(observed_agreement * (1 - observed_agreement) / len(roi_ids)) / (1 - expected_agreement)
    assert agreement.interval == pytest.approx((agreement.kappa - margin, agreement.kappa + margin), abs=0.02)


def test_fleiss_kappa_follows_its_definition(collection):
    rng = np.random.default_rng(1)
    roi_ids = add_rois(collection, 30)
    votes = np.where(rng.random((4, 30)) < 0.6, rng.integers(3, size=30), rng.integers(3, size=(4, 30)))
    add_labels(
        collection, roi_ids, **{reader: np.take(ANSWERS, row) for reader, row in zip("ABCD", votes, strict=True)}
    )
    counts = np.stack([(votes == value).sum(0) for value in range(3)], 1)
    observed_agreement = ((counts**2).sum(1) - 4).mean() / 12
    expected_agreement = ((counts.mean(0) / 4) ** 2).sum()
    agreement = collection.agreement()
    assert (agreement.method, agreement.kappa) == (
        "Fleiss",
        pytest.approx((observed_agreement - expected_agreement) / (1 - expected_agreement)),
    )


def test_kappa_is_none_where_it_is_not_defined(collection):
    assert collection.agreement().kappa is None
    add_labels(collection, add_rois(collection, 2), A=["normal"] * 2, B=["normal"] * 2)
    agreement = collection.agreement()
    assert (agreement.percent, agreement.kappa, agreement.interval) == (100, None, None)


def test_only_blind_labels_count_for_agreement(collection):
    roi_ids = add_rois(collection, 4)
    add_labels(collection, roi_ids, A=["emphysema"] * 4)
    add_labels(collection, roi_ids, A=["normal"] * 4)  # corrected while there was nothing to see
    entries = [collection.label(roi_id, "B", "reticular") for roi_id in roi_ids]
    collection.undo(entries[0])
    collection.label(roi_ids[0], "B", "normal")  # a mistake, undone immediately
    initial_state = collection.agreement()
    assert initial_state.percent == 25
    collection.label(roi_ids[1], "B", "normal")
    collection.reveal(roi_ids[2], "A")
    collection.undo(entries[2])
    collection.label(roi_ids[2], "B", "normal")
    collection.reveal(roi_ids[3], "C")
    collection.label(roi_ids[3], "C", "normal")
    assert collection.agreement() == initial_state and list(collection.consensus()) == roi_ids[:3]


def test_queues_skip_undo_and_settle_only_the_labels_that_were_shown(collection):
    roi_ids = add_rois(collection, 3)
    add_labels(collection, roi_ids, B=["normal"] * 3)
    queue = LabelQueue(collection, "A")
    roi_ids = [roi.id for roi in queue.pending]
    queue.skip_roi()
    for pattern in ("normal", "unusable"):
        queue.submit_answer(pattern)
    queue.undo_answer()
    assert (queue.current.id, len(queue.pending), queue.total_count) == (roi_ids[2], 2, 3)
    for pattern in ("reticular", "emphysema", "normal"):
        queue.submit_answer(pattern)
    assert collection.labels("A") == dict(zip(roi_ids, ("emphysema", "normal", "reticular"), strict=True))
    disputes = ConsensusQueue(collection, "A")
    disputes.select_roi(roi_ids[0])
    assert {key: entry.value for key, entry in disputes.reveal_labels().labels.items()} == {
        "a": "emphysema",
        "b": "normal",
    }
    collection.label(roi_ids[0], "C", "consolidation")  # which A has not been shown
    for pattern in ("emphysema", "reticular"):
        disputes.submit_answer(pattern)
    assert collection.consensus() == {roi_ids[1]: "normal", roi_ids[2]: "reticular"}


def test_each_reader_has_a_lasting_order_of_their_own(collection):
    roi_ids = add_rois(collection, 12)
    anna, anna_again, ben = (
        [roi.id for roi in LabelQueue(collection, name).pending] for name in ("Dr. Anna", "dr anna", "Ben")
    )
    assert (
        anna == anna_again and len({tuple(roi_ids), tuple(anna), tuple(ben)}) == 3 and sorted(anna) == sorted(roi_ids)
    )


def test_a_readers_copy_holds_no_other_labels_and_no_key(collection, tmp_path):
    roi_ids = add_rois(collection, 2)
    add_labels(collection, roi_ids, Annabel=["honeycombing"] * 2, Ben=["normal"])
    path = collection.copy_for("ben", tmp_path / "stick/ben.lungcad")
    assert list(path.parent.iterdir()) == [path]
    assert b"Annabel" not in path.read_bytes() and b"honeycombing" not in path.read_bytes()
    with lc.RoiCollection.open(path) as copy:
        assert (copy.owner, copy.rois(), copy.labels("Ben")) == ("ben", collection.rois(), {roi_ids[0]: "normal"})
        collection.reveal(roi_ids[0], "Annabel")
        copy.label(roi_ids[0], "Ben", "honeycombing")  # after the two had looked at it together
    with pytest.raises(lc.LungCADError, match="may hold labels"):
        collection.copy_for("Ben", path)
    collection.merge(path)
    assert (collection.consensus(), collection.agreement().percent, collection.owner) == (
        {roi_ids[0]: "honeycombing"},
        0,
        "",
    )


@pytest.mark.parametrize("seed", range(3))
def test_merging_in_any_order_and_again_gives_the_same(collection, tmp_path, seed):
    rng = np.random.default_rng(seed)
    add_rois(collection, 4)
    paths = [collection.copy_for(reader, tmp_path / f"{reader}.lungcad") for reader in "ABC"]
    for path in paths:
        with lc.RoiCollection.open(path) as copy, copy.transaction():
            add_rois(copy, 2, first_seed=4 + rng.integers(2))
            roi_ids = [roi.id for roi in copy.rois()]
            for _ in range(15):
                record_answer = copy.label if rng.random() < 0.8 else copy.adjudicate
                entry = record_answer(rng.choice(roi_ids), rng.choice([copy.owner, "A"]), rng.choice(ANSWERS[:2]))
                if entry and rng.random() < 0.2:
                    copy.undo(entry)
            copy.move(
                roi_ids[0], RoiCropper(create_small_scan(0)).create_placement((rng.uniform(20, 70), 30, 0), "RLL")
            )
            copy.describe(create_small_scan(1), scanner=copy.owner)
    results = []
    for order in itertools.permutations(paths):
        with lc.RoiCollection.open(shutil.copy(order[0], tmp_path / "merged.lungcad")) as merged:
            get_collection_state(merged)  # so that what it has in memory must be brought up to date
            for path in order:
                merged.merge(path)
            assert merged.merge(order[1]) == merged.merge(merged.path) == (0, 0)
            results.append(get_collection_state(merged))
    assert all(result == results[0] for result in results) and len(results[0][0]) <= 7 and results[0][2].count


def test_a_clock_that_is_behind_does_not_lose_a_correction(collection):
    (roi_id,) = add_rois(collection, 1)
    collection.label(roi_id, "A", "normal")
    with mock.patch("time.time_ns", return_value=10**18):
        collection.label(roi_id, "A", "reticular")
    assert collection.labels("A") == {roi_id: "reticular"}


def test_collections_with_other_keys_merge_only_when_told_that_patients_differ(collection, tmp_path, lungcad):
    collection.add(create_small_scan(0, patient_id="X"), CENTRE_LPS, "RUL")
    with lc.RoiCollection.open(tmp_path / "far/other.lungcad", create=True) as other:
        other.add(create_small_scan(1, patient_id="Y"), CENTRE_LPS, "RUL")
    assert "count as two" in lungcad("rois", "merge", collection.path, other.path, fails=True)
    assert lungcad("rois", "merge", collection.path, other.path, "--other-patients", "--json")["rois"] == 1
    assert lungcad("rois", "merge", tmp_path / "new.lungcad", other.path, collection.path, "--json")["rois"] == 2


WRITER_SCRIPT = """
import itertools, sys
import lungcad_core as lc
from lungcad_core.patterns import PATTERNS
with lc.RoiCollection.open(sys.argv[1]) as collection:
    for roi, pattern in zip(itertools.cycle(collection.rois()), itertools.cycle(PATTERNS)):
        print(collection.label(roi.id, sys.argv[2], pattern), flush=True)
"""


def test_writers_that_run_together_and_are_killed_lose_nothing_acknowledged(collection):
    add_rois(collection, 7)
    acknowledged = set()
    for round_number in range(3):
        command = [sys.executable, "-c", WRITER_SCRIPT, collection.path]
        root = Path(lc.__file__).parents[1]
        writers = [
            subprocess.Popen([*command, f"{name}{round_number}"], stdout=subprocess.PIPE, text=True, cwd=root)
            for name in "AB"
        ]
        try:
            lines = [writer.stdout.readline() for _ in range(5 + 7 * round_number) for writer in writers]
        finally:
            for writer in writers:
                writer.kill()
        assert all(lines), "a writer stopped by itself"
        for writer in writers:
            with writer:
                lines += writer.stdout.readlines()
        acknowledged |= {line.strip() for line in lines if line.endswith("\n")}
        with lc.RoiCollection.open(collection.path) as reopened_collection:
            stored_ids = {entry.id for entry in reopened_collection.history()}
            assert acknowledged <= stored_ids and len(stored_ids - acknowledged) <= 2 * (round_number + 1)
            assert reopened_collection.store.query_value("PRAGMA integrity_check") == "ok"
    assert collection.agreement().count == 7


def test_a_writer_killed_within_a_transaction_leaves_none_of_it(collection):
    """Enough is written for SQLite to have changed the file itself, which the next reader must roll back."""
    collection.label(add_rois(collection, 1)[0], "A", "normal")
    initial_state = get_collection_state(collection)
    size = collection.path.stat().st_size
    script = (
        "import os, sys, lungcad_core as lc, roi_examples\n"
        "with lc.RoiCollection.open(sys.argv[1]) as collection, collection.transaction():\n"
        "    roi_examples.add_rois(collection, 200)\n"
        "    os._exit(9)"
    )
    paths = [str(Path(lc.__file__).parents[1]), str(Path(__file__).parent)]
    assert (
        subprocess.run([sys.executable, "-c", f"import sys; sys.path += {paths}\n{script}", collection.path]).returncode
        == 9
    )
    assert collection.path.stat().st_size > size
    with lc.RoiCollection.open(collection.path) as reopened_collection:
        assert get_collection_state(reopened_collection) == initial_state
