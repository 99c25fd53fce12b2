import io
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pandas as pd
import pytest

from nemo_sft.core.errors import SFTDataError
from tests.reading.rows import numbered, read, rows_of, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
HEADER = ["prompt", "completion"]


def workbook(path, number_format=None, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        if number_format:
            sheet["B2"].number_format = number_format
    book.save(path)
    return path


def rewritten(path, old, new):
    """What other writers store, and openpyxl cannot."""
    out = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as target:
        entries = {name: source.read(name) for name in source.namelist()}
        assert any(old in data for data in entries.values())
        for name, data in entries.items():
            target.writestr(name, data.replace(old, new))
    return write(path, out.getvalue())


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (42.0, None, "42"),
        (0.1 + 0.2, None, "0.3"),
        (1e-7, None, "0.0000001"),
        (7, "000", "007"),
        (0.125, "0.0%", "12.5%"),
        (2.5, "0", "3"),
        (1.5, "0.0#", "1.5"),
        (-1200, '"$"#,##0.00', "-$1,200.00"),
        (-5, "#,##0_);[Red](#,##0)", "(5)"),
        (3, "0.00\\ [$€-407]", "3.00 €"),
        (True, None, "TRUE"),
        (None, "0.00", ""),
        (" 007 ", None, " 007 "),
        ("a_x000D_\nb", None, "a\nb"),
        (date(2024, 3, 1), "d/m/yy", "2024-03-01"),
        (datetime(2024, 3, 1, 9, 30), None, "2024-03-01 09:30:00"),
        (time(9, 30), None, "09:30:00"),
        (timedelta(hours=26, seconds=5), None, "26:00:05"),
    ],
)
def test_a_cell_is_the_text_that_it_shows(tmp_path, value, number_format, shown):
    path = workbook(tmp_path / "a.xlsx", number_format, data=[HEADER, ["q", value]])
    assert rows_of(path) == [{"prompt": "q", "completion": shown}]


def test_what_pandas_writes_is_read_past_a_wrong_declared_size(tmp_path):
    pd.DataFrame(numbered(3)).to_excel(tmp_path / "a.xlsx")
    assert rows_of(rewritten(tmp_path / "a.xlsx", b'ref="A1:C4"', b'ref="A1:A1"')) == numbered(3)


def test_lines_are_the_sheets_rows(tmp_path):
    rows = [["Export"], [], [None, *HEADER], [None, "a", "b"], [], [None, "c", None, "skip"]]
    with pytest.warns(UserWarning, match="header is on line 3"):
        found = read(workbook(tmp_path / "a.xlsx", data=rows))
    assert [(origin.line, row) for origin, row in found] == [
        (4, {"prompt": "a", "completion": "b"}),
        (6, {"prompt": "c", "completion": "", "column 4": "skip"}),
    ]


def test_a_formula_gives_its_saved_value_or_an_error(tmp_path):
    path = workbook(tmp_path / "a.xlsx", data=[HEADER, ["a", "=1+1"], ["b", "=2+2"], ["c", "#N/A"]])
    saved, unsaved, failed = rows_of(rewritten(path, b"<f>1+1</f>", b"<v>2</v><f>1+1</f>"))
    assert saved == {"prompt": "a", "completion": "2"}
    assert "B3 has no saved value" in str(unsaved)
    assert "B4 shows the error #N/A" in str(failed)


def test_no_sheet_is_skipped_in_silence(tmp_path):
    table = [HEADER, ["q0", "a0"]]
    with pytest.warns(UserWarning, match="only the sheet 'data' is read, not 'about'"):
        assert rows_of(workbook(tmp_path / "a.xlsx", about=[["Made in May"]], data=table)) == numbered(1)
    with pytest.raises(SFTDataError, match="several sheets of data: 'train', 'test'"):
        read(workbook(tmp_path / "b.xlsx", train=table, test=table))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"<sheetData><row", lambda: b"<sheetData>" + b" " * (33 << 20) + b"<row", "would unpack to 33 MiB"),
        (b'<row r="2"', lambda: b'<row r="9999999999"', "beyond the last"),
        (b"</sheetData>", lambda: b"", "cannot be read as an Excel workbook"),
    ],
)
def test_bombs_and_damage_are_refused(tmp_path, old, new, message):
    with pytest.raises(SFTDataError, match=message):
        read(rewritten(workbook(tmp_path / "a.xlsx", data=[HEADER, ["a", "b"]]), old, new()))
