"""Where ROIs are proposed, the quotas, and who can learn why an ROI was proposed."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import roi_examples
from roi_examples import create_stub_session

import lungcad_core as lc
from lungcad_core.anatomy.names import LOBES
from lungcad_core.annotation.exporting import export_collection
from lungcad_core.patterns import CONSOLIDATION, GROUND_GLASS, HONEYCOMBING, RETICULAR

collection = roi_examples.collection


def propose_rois(collection, session, **options):
    return [collection.roi(roi_id) for roi_id in collection.propose(session.scan, session=session, **options)]


def crop_roi(array, roi):
    plane, top, left = roi.corner
    return array[plane, top : top + 30, left : left + 30]


def create_finding(box, **attributes):
    return SimpleNamespace(box=box, mask=np.ones([span.stop - span.start for span in box], bool), **attributes)


def test_random_proposals_avoid_dense_tissue_that_is_no_traced_vessel(collection):
    for seed in range(4):
        session = create_stub_session(seed)
        session.scan.hu[:, 95:107, 40:52] = 40
        rois = propose_rois(collection, session)
        assert [(roi.lobe, roi.flags) for roi in rois] == [(lobe, ()) for lobe in LOBES]
        assert all((crop_roi(session.scan.hu, roi) > -200).sum() < 15 for roi in rois)
    assert len({roi.corner[1:] for roi in collection.rois()}) > 12


def test_proposals_can_be_where_the_model_is_least_sure_and_a_removed_one_does_not_recur(collection):
    session = create_stub_session()
    rois = propose_rois(collection, session, least_sure=True)
    assert [roi.lobe for roi in rois] == list(LOBES) and min(min(roi.corner[1:]) for roi in rois) > 95
    collection.remove(rois[0].id)
    (replacement,) = propose_rois(collection, session, least_sure=True)
    assert np.abs(np.subtract(replacement.corner, rois[0].corner)).max() >= 30


def test_a_proposal_by_pattern_may_lie_directly_under_the_pleura(collection):
    session = create_stub_session()
    session.patterns.labels[[2, 4], 80:140, 5:30] = HONEYCOMBING
    rois = propose_rois(collection, session, pattern="Honeycomb")
    assert [roi.lobe for roi in rois] == ["RLL", "LLL"]
    assert all((crop_roi(session.patterns.labels, roi) == HONEYCOMBING).mean() > 0.7 for roi in rois)
    assert propose_rois(collection, session, pattern="emphysema") == []
    for options, message in (({"pattern": "unusable"}, "not a pattern"), ({"pattern": "normal", "balance": 1}, "one")):
        with pytest.raises(lc.LungCADError, match=message):
            propose_rois(collection, session, **options)


def test_no_proposal_lies_on_a_tumour_or_on_dense_tissue_that_the_exam_does_not_call_an_opacity(collection):
    session = create_stub_session()
    session.patterns.labels[:2, 110:155, 110:155] = GROUND_GLASS
    session.exam.nodules.append(create_finding(np.s_[0:1, 125:135, 125:135]))
    session.exam.opacities.append(create_finding(np.s_[2:4, 5:70, 5:70], kind="consolidation"))
    session.exam.opacities.append(create_finding(np.s_[4:5, 5:70, 5:70], kind="effusion"))
    session.exam.nodules.append(create_finding(np.s_[3:4, 20:50, 20:50]))
    assert [roi.lobe for roi in propose_rois(collection, session, pattern="ground_glass")] == ["RML"]
    (roi,) = propose_rois(collection, session, pattern="consolidation")
    assert roi.lobe == "RLL" and (crop_roi(session.patterns.labels, roi) == CONSOLIDATION).mean() > 0.8


def test_balancing_fills_each_scanners_rarest_pattern_first_up_to_the_quota(collection):
    def propose_balanced(seed, scanner):
        session = create_stub_session(seed, scanner=scanner)
        session.patterns.labels[:, 75:115, 10:50] = RETICULAR
        session.patterns.labels[2, 115:155, 10:50] = HONEYCOMBING
        return propose_rois(collection, session, balance=True, quota=3)

    first_rois = propose_balanced(0, "A")
    assert collection.count_expected_patterns() == {"A": Counter(normal=2, reticular=2, honeycombing=1)}
    assert len(propose_balanced(1, "A")) == 3 and len(propose_balanced(2, "B")) == 5
    assert collection.count_expected_patterns()["A"] == Counter(normal=3, reticular=3, honeycombing=2)
    for roi in first_rois:  # The readers' answers replace the map's.
        collection.label(roi, "Reader", "unusable")
    assert len(propose_balanced(3, "A")) == 5
    assert collection.count_expected_patterns()["A"] == Counter(normal=3, reticular=3, honeycombing=2)


def test_the_evaluation_counts_proposals_and_no_reader_learns_their_reason(collection, tmp_path):
    session = create_stub_session()
    session.patterns.labels[:2, 80:140, 5:45] = HONEYCOMBING
    moved_roi, _ = propose_rois(collection, session, pattern="honeycombing")
    collection.move(moved_roi.id, collection.create_cropper(session.scan).create_placement((70, 70, 0), "RUL"))
    propose_rois(collection, session)
    copy_path = collection.copy_for("Reader", tmp_path / "copy.lungcad")
    for path in (copy_path, *export_collection(collection, tmp_path / "export")):
        assert not any(word in path.read_bytes() for word in (b"honeycombing", b"random", b"proposal"))
    with lc.RoiCollection.open(copy_path) as copy:
        for roi in copy.rois():
            copy.adjudicate(roi, "Reader", "normal")
    collection.merge(copy_path)
    assert collection.training_set().describe_selection() == (
        "4 of 5 ROIs were proposed by LungCAD: 3 at random, 1 where a model's map showed a pattern. "
        "ROIs are 21 mm wide."
    )


@pytest.mark.parametrize("one_per_lobe", [True, False])
def test_repainted_regions_become_rois(collection, one_per_lobe):
    session = create_stub_session()
    assert collection.propose_repainted(session) == []
    collection.one_per_lobe = one_per_lobe
    labels = session.patterns.labels
    labels[1, 80:105, 20:45] = RETICULAR
    labels[1, 80:105, 100:125] = HONEYCOMBING
    labels[3, 100:104, 100:104] = HONEYCOMBING  # too small
    session.patterns.repainted = labels >= RETICULAR
    rois = [collection.roi(roi_id) for roi_id in collection.propose_repainted(session)]
    assert [roi.lobe for roi in rois] == ["RML"] * (1 if one_per_lobe else 2)
    assert all(crop_roi(session.patterns.repainted, roi).mean() > 0.5 for roi in rois)
    assert collection.propose_repainted(session) == [] and not collection.history()


def test_the_shipped_models_propose_the_phantoms_honeycombing(collection, phantom):
    rois = [collection.roi(roi_id) for roi_id in collection.propose(phantom.scan, pattern="honeycombing")]
    assert rois and all((crop_roi(phantom.patterns, roi) == HONEYCOMBING).mean() > 0.4 for roi in rois)
