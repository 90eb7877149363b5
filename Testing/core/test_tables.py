"""Tables as people save them."""

import zipfile

import openpyxl
import pytest

from lungcad_core import LungCADError, tables
from lungcad_core.tables import read_table, write_table

WESTERN = ["Müller", "José", "Søren", "Åsa", "Núñez", "Weiß", "João", "Niccolò", "O’Brien", "Bœuf", "Hélène Lefèvre"]
OTHERS = ["Dvořák", "Иванов", "山田太郎", "Γιώργος"]


@pytest.fixture
def write_csv(tmp_path):
    def write_csv(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return tmp_path / "list.csv"

    return write_csv


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
def test_a_name_in_the_shortest_table_is_read_as_it_was_typed(write_csv, encoding):
    for name in WESTERN + OTHERS * (encoding != "cp1252"):
        for text in (f"scan\r\n{name}\r\n", f"age\tscan\r\n63\t{name}\r\n"):
            assert [row.text("scan") for row in read_table(write_csv(text, encoding), ["scan"])] == [name]


@pytest.mark.parametrize(("code_page", "name"), [("cp1250", "Dvořák"), ("cp1251", "Иванов"), ("cp932", "山田太郎")])
def test_plain_csv_is_in_the_code_page_of_this_windows(write_csv, monkeypatch, code_page, name):
    monkeypatch.setattr(tables, "CODE_PAGE", code_page)
    assert read_table(write_csv(f"scan\r\n{name}\r\n", code_page), ["scan"])[0].text("scan") == name


def test_an_accent_far_down_is_read(write_csv):
    rows = read_table(write_csv("scan\n" + ("a" * 99 + "\n") * 3000 + "Müller\n", "cp1252"), ["scan"])
    assert rows[-1].text("scan") == "Müller"


def test_a_workbook_gives_the_rows_of_the_sheet_with_the_header(tmp_path):
    cases = [["My study"], [], ["Scan", "Age", "S (mm)"], ["Müller.nii", 63, -12.5], [], [7, None, "3,5"]]
    rows = read_table(write_workbook(tmp_path / "list.xlsx", notes=[["Read me"]], cases=cases), ["scan"])
    assert [(row.line, row.text("scan"), row.text("age"), row.number("s_mm")) for row in rows] == [
        (4, "Müller.nii", "63", -12.5),
        (6, "7", "", 3.5),
    ]


def test_two_sheets_of_cases_are_not_chosen_between(tmp_path):
    with pytest.raises(LungCADError, match="more than one sheet"):
        read_table(write_workbook(tmp_path / "list.xlsx", old=[["scan"], ["a"]], new=[["scan"], ["b"]]), ["scan"])


def test_a_workbook_that_is_damaged_or_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    path = write_workbook(tmp_path / "list.xlsx", cases=[["scan"], ["a"]])
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(LungCADError, match="not a workbook"):
        read_table(path, ["scan"])
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet", " " * 20_000)
    monkeypatch.setattr(tables, "MAX_BYTES", 10_000)
    with pytest.raises(LungCADError, match="over the limit"):
        read_table(path, ["scan"])


@pytest.mark.parametrize(
    "lines",
    [
        'B,"Smith.nii,\nC,Smith2.nii,\n',
        'B,"Smith.nii,\nC,Smith2.nii",\nD,d.nii,\n',
        'B,"Smith.nii\nC,Smith2.nii"\n',
        'B,b.nii,"Smith\nC,Smith2.nii,"seen twice"\n',
        '"B,Smith.nii,\n',
        'B,"Smith.nii,',
        pytest.param('B,"Smith.nii,\n' + "C,Smith2.nii,\n" * 20_000, id="long"),
    ],
)
def test_a_stray_quote_is_refused_by_its_line_and_shows_no_cell(write_csv, lines):
    with pytest.raises(LungCADError, match=r"line 3: a quote") as caught:
        read_table(write_csv("case_id,scan,note\nA,a.nii,\n" + lines), ["scan"])
    assert "Smith" not in str(caught.value) and "list.csv" not in caught.value.message


def test_a_note_may_hold_quotes_and_line_breaks(write_csv):
    rows = read_table(write_csv('id,scan,note\nA,a.nii,"seen ""twice""\nby me, too"\nB,b.nii,5" wide\n'), ["scan"])
    assert [(row.line, row.text("note")) for row in rows] == [(2, 'seen "twice"\nby me, too'), (4, '5" wide')]


def test_what_is_written_is_never_taken_for_a_stray_quote(tmp_path):
    path = write_table(tmp_path / "out.csv", [{"id": "A", "problem": 'No "scan".\n1, 2, 3'}])
    assert read_table(path, ["id"])[0].text("problem") == 'No "scan". 1, 2, 3'
