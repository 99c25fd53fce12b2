import io
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pandas as pd
import pytest

from nemo_sft import SFTDataError, make_sft_dataset
from tests.encoding.encoded import snapshot
from tests.sources.rows import jsonl, numbered, read, rows_of, write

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
        (0, '_("$"* #,##0.00_);_("$"* (#,##0.00);_("$"* "-"??_);_(@_)', "$0.00"),
        (5551234567, "000-000-0000", "555-123-4567"),
        (123456789012, None, "123456789012"),
        (1 / 3, "@", "0.333333333333333"),
        (12345, "0.00E+00", "12345"),
        (0.5, "0 ?/?", "0.5"),
        (5, '[>3]"many";0', "5"),
        (1e30, "0.00", "1" + "0" * 30),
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


@pytest.mark.parametrize("number_format", ["0", "0.0", "0%", '0.0"x"'])
@pytest.mark.parametrize(
    ("column", "options"), [("weight", {}), (" Loss_Weight", {}), ("score", {"columns": {"weight": "score"}})]
)
def test_a_weight_is_its_value_whatever_it_shows(tmp_path, gpt2, column, options, number_format):
    path = workbook(tmp_path / "a.xlsx", number_format, data=[["prompt", column, "completion"], ["q", 0.125, "a"]])
    expected = make_sft_dataset([{"prompt": "q", "completion": "a", "weight": 0.125}], gpt2).to_list()
    assert make_sft_dataset(path, gpt2, **options).to_list() == expected
    assert max(expected[0]["loss_weights"]) == 0.125


def test_a_verdict_is_a_number_but_an_answer_called_weight_is_text(tmp_path):
    path = workbook(tmp_path / "a.xlsx", "0.00", data=[["prompt", "label", "completion"], ["q", 0, "a"]])
    assert rows_of(path)[0]["label"] == "0"
    path = workbook(tmp_path / "b.xlsx", '0.0" kg"', data=[["item", "weight"], ["Flour", 1.25]])
    assert rows_of(path, columns={"prompt": "item", "completion": "weight"})[0]["weight"] == "1.3 kg"


@pytest.mark.parametrize(("column", "options"), [("weight", {}), ("score", {"transform": dict})])
def test_a_formula_with_no_value_is_no_weight(tmp_path, column, options):
    path = workbook(tmp_path / "a.xlsx", data=[[*HEADER, column], ["a", "b", 0], ["c", "d", "=1/4"], ["e", "f", "=2"]])
    # XlsxWriter saves 0 for every formula.
    zero, unsaved, placeholder = rows_of(rewritten(path, b"<f>2</f>", b"<v>0</v><f>2</f>"), **options)
    assert zero[column] == "0"
    assert "C3 has no saved value" in str(unsaved)
    assert "C4 has no saved value" in str(placeholder)
    assert rows_of(rewritten(path, b' fullCalcOnLoad="1"', b""), **options)[2][column] == "0"
    assert rows_of(path, ignore=[column], **options)[1] == {"prompt": "c", "completion": "d", column: ""}


def test_openpyxl_says_nothing_of_extensions(tmp_path):
    validation = b'<extLst><ext uri="{CCE6A557-97BC-4b89-ADB6-D9C93CAAB3DF}"/></extLst></worksheet>'
    path = rewritten(workbook(tmp_path / "a.xlsx", data=[HEADER, ["q0", "a0"]]), b"</worksheet>", validation)
    with pytest.warns(UserWarning, match="Data Validation"):
        openpyxl.load_workbook(path)
    assert rows_of(path) == numbered(1)


@pytest.fixture
def months(tmp_path):
    sheets = {"May": [HEADER, ["q0", "a0"]], "June": [HEADER[::-1], ["a1", "q1"]], "about": [["Made in July"]]}
    return workbook(tmp_path / "a.xlsx", **sheets)


def test_sheets_are_read_in_the_order_given(months):
    assert read(months, sheet="June") == [((str(months), 0, 2), numbered(2)[1])]
    assert read(months.parent, sheet=["June", "May"]) == [
        ((f"{months}, sheet 'June'", 0, 2), numbered(2)[1]),
        ((f"{months}, sheet 'May'", 0, 2), numbered(2)[0]),
    ]
    beside = write(months.with_name("b.jsonl"), jsonl(numbered(1, start=2)))
    assert rows_of([months.rename(months.with_name("export")), beside], sheet=["May", "June"]) == numbered(3)


def test_each_choice_of_sheets_has_its_own_cache_entry(months, gpt2):
    first, second = numbered(2)
    for sheet, rows in [("May", [first]), ("June", [second]), (["May", "June"], [first, second])] * 2:
        assert make_sft_dataset(months, gpt2, sheet=sheet).to_list() == make_sft_dataset(rows, gpt2).to_list()


def test_a_sheet_that_cannot_be_read_is_refused(months):
    with pytest.raises(TypeError, match=r"no sheet 'july'.*'May', 'June', 'about'"):
        read(months, sheet=["May", "july"], limit=1)
    with pytest.raises(SFTDataError, match="the sheet 'Sheet' is empty"):
        read(months, sheet=["May", "Sheet"])
    for source in (write(months.with_name("a.csv"), "text\na\n"), numbered(1), "org/set"):
        with pytest.raises(TypeError, match="sheet applies only to Excel workbooks"):
            make_sft_dataset(source, snapshot("gpt2"), sheet="May")


def test_no_sheet_is_skipped_in_silence(tmp_path):
    table = [HEADER, ["q0", "a0"]]
    with pytest.warns(UserWarning, match="only the sheet 'data' is read, not 'about'. Pass sheet='data'"):
        assert rows_of(workbook(tmp_path / "a.xlsx", about=[["Made in May"]], data=table)) == numbered(1)
    with pytest.raises(SFTDataError, match=r"several sheets of data: 'train', 'test'\. Pass sheet="):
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
