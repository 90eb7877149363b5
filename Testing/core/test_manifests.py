"""Reading a cohort's manifest as users save it."""

import openpyxl
import pytest

import lungcad_core as lc
from lungcad_core.cohort.cases import Prior, find_cases


@pytest.mark.parametrize("column", ["name", "scan", "remark"])
@pytest.mark.parametrize("closed", ["", '"'])
def test_a_stray_quote_swallows_no_case(tmp_path, column, closed):
    columns = "case_id,L,P,S," + ",".join(sorted(["name", "scan", "remark"], key=column.__eq__))
    text = f'{columns}\nA,1,2,3,a,a,"a\nB,1,2,3,Smith,Smith,Smith{closed}\n'
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(lc.LungCADError, match="quote"):
        lc.run_cohort([tmp_path / "list.csv"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_manifest_as_excel_saves_it_gives_the_same_cases(tmp_path):
    rows = [("Case ID", "Scan", "L", "P", "S", "Name", "Age"), (17, "Zoë\\ct.nii", 1.5, -2, 3, "Größter", 61)]
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "list.xlsx")
    for name, separator, encoding in (("list.csv", ",", "utf-8"), ("list.txt", "\t", "utf-16")):
        (tmp_path / name).write_text("\n".join(separator.join(map(str, row)) for row in rows), encoding)
    (case,) = find_cases([tmp_path / "list.csv"], tmp_path / "out")
    assert (case.case_id, case.path, case.points) == ("17", tmp_path / "Zoë/ct.nii", (("Größter", (1.5, -2, 3)),))
    assert all(find_cases([tmp_path / name], tmp_path / "out") == [case] for name in ("list.xlsx", "list.txt"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("case_id,scan\n../up,a.nii", "cannot name a folder"),
        ("case_id,scan\nA,a.nii\nA,b.nii", "line 3: it disagrees"),
        ("case_id,scan\nA,a.nii\na,b.nii", "share the folder"),
        ("scan,L,P,S\na.nii,1,2,", "line 2: s is ''"),
        ("scan,x,y,z\na.nii,1,2,3", "no known frame"),
        ("scan,smoker\na.nii,perhaps", "line 2: smoker is 'perhaps'"),
        ("scan,prior,prior_days\na.nii,b.nii,1.5", "line 2: prior_days is '1.5'"),
        ("scan,prior_days\na.nii,90", "but no prior"),
        ("scan,prior,insist\na.nii,b.nii,maybe", "insist is 'maybe'"),
        ("case_id,scan,prior\nA,a.nii,b.nii\nA,a.nii,c.nii", "line 3: it disagrees"),
        ("scan\n", "no cases"),
        ("scan\na.nii\0", "NUL"),
    ],
)
def test_a_faulty_manifest_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(lc.LungCADError, match=message):
        find_cases([tmp_path / "list.csv"], tmp_path / "out")


def test_a_manifest_gives_the_previous_category(tmp_path):
    text = "scan,setting,Previous category\na.nii,repeat screen,4a"
    (tmp_path / "list.csv").write_text(text)
    (case,) = find_cases([tmp_path / "list.csv"], tmp_path / "out")
    assert case.patient.previous_category == "4A"


def test_a_manifest_names_a_prior_once_for_a_case(tmp_path):
    text = "ID;Scan;Prior scan;Prior days;Insist;Prior series\nA;a.nii\nA;a.nii;old\\a.nii;365,0;Yes;3.0\nB;b;N/A;-;no"
    (tmp_path / "list.csv").write_text(text)
    first, second = find_cases([tmp_path / "list.csv"], tmp_path / "out")
    assert (first.prior, second.prior) == (Prior(tmp_path / "old/a.nii", "3", 365, True), None)


def test_a_manifests_unused_columns_are_named(tmp_path, caplog):
    (tmp_path / "list.csv").write_text("scan,Left,Posterior,Superior,age\na.nii,1,2,3,60")
    (case,) = find_cases([tmp_path / "list.csv"], tmp_path / "out")
    assert not case.points and "not used: left, posterior, superior." in caplog.text
