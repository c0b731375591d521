"""Rows of a user's table (CSV, TSV, a workbook, JSON Lines or Parquet), however it was saved, with their places."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grounding_datasets.common.errors import GroundingError, reason
from grounding_datasets.common.files import parse_json, read_text

SEPARATORS = ",\t;|"
HEADER_SEARCH_LINES = 50
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_SPREADSHEET_ERRORS = {"#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"}
_FILE_ENDING = re.compile(r"\S\.([a-z][a-z0-9]{1,3})$")

csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # The file is in memory by then, so a limit saves nothing.


@dataclass(frozen=True)
class Row:
    where: str
    cells: dict[str, Any]  # by `column_name`; None where a formula failed
    fault: str | None = None  # why the row could not be parsed


def column_name(name: str) -> str:
    """`File Name`, `file-name` and ` file_name` are one column."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def plain_text(cell: str) -> str:
    """A cell's text without the invisible marks that pasting leaves, which would change its tokens."""
    cell.encode()  # Raises a ValueError for half of an emoji, which no tokenizer accepts.
    return cell.replace("\N{NO-BREAK SPACE}", " ").replace("\0", "").strip()


def read_rows(
    path: Path,
    is_header: Callable[[list[str]], bool],
    wanted: str,
    implied_header: Callable[[list[str]], list[str] | None] | None = None,
) -> Iterator[Row]:
    """The rows of a table of any kind.

    `is_header` tells a header from titles above it, and `wanted` describes it for errors. For a CSV file that has none,
    `implied_header` may name the columns from the cells of the first row.
    """
    if path.suffix.lower() == ".parquet":
        return _parquet_rows(path)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _workbook_rows(path, is_header, wanted)
    text = read_text(path)
    if re.match(r"\s*\[\s*\{", text):
        return _json_array_rows(path, text)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return _json_lines_rows(path, text)
    lines = io.StringIO(text).readlines()
    header = _find_header(lines, is_header)
    if header is None and implied_header and (names := implied_header(next(csv.reader(lines), []))):
        header = 0, ",", names
    if header is None:
        raise GroundingError(f"{path} has no header with {wanted}. It starts: {text.strip()[:80]!r}.")
    return _delimited_rows(path, lines, *header)


def _object_row(where: str, value: Any) -> Row:
    if not isinstance(value, dict):
        return Row(where, {}, "not a JSON object")
    return Row(where, {column_name(name): cell for name, cell in value.items()})


def _json_lines_rows(path: Path, text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield _object_row(f"{path}, line {number}", parse_json(line))
            except json.JSONDecodeError as error:
                yield Row(f"{path}, line {number}", {}, f"not valid JSON ({error.msg}); write one object a line")


def _json_array_rows(path: Path, text: str) -> Iterator[Row]:
    try:
        values = parse_json(text)
    except json.JSONDecodeError as error:
        raise GroundingError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend the file.") from error
    for number, value in enumerate(values, 1):
        yield _object_row(f"{path}, entry {number}", value)


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        # Hugging Face stores class labels as numbers, and their names in the file's metadata.
        info = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        classes = {
            column: dict(enumerate(feature["names"]))
            for column, feature in info.get("features", {}).items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
        values = (value for batch in file.iter_batches(batch_size=256) for value in batch.to_pylist())
        for number, value in enumerate(values, 1):
            value |= {f"{column}_name": names.get(value[column]) for column, names in classes.items()}
            yield _object_row(f"{path}, row {number}", value)
    except (OSError, pyarrow.ArrowException) as error:
        raise GroundingError(f"Cannot read {path} as Parquet: {reason(error)}. Copy the file again.") from error


def _workbook_rows(path: Path, is_header: Callable[[list[str]], bool], wanted: str) -> Iterator[Row]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except (OSError, CalamineError) as error:
        raise GroundingError(f"Cannot read {path} as a workbook: {reason(error)}. Save it again, or as CSV.") from error
    headers = {}
    for sheet, rows in sheets.items():
        for number, row in reversed(list(enumerate(rows[:HEADER_SEARCH_LINES], 1))):
            if is_header(names := [column_name(str(cell)) for cell in row]):
                headers[sheet] = number, names
    if not headers:
        raise GroundingError(f"No sheet of {path} has a header with {wanted}.")
    if len(headers) > 1:
        raise GroundingError(f"{path} has several such sheets ({', '.join(headers)}). Save the one to use by itself.")
    ((sheet, (done, names)),) = headers.items()
    _require_distinct(names, f"{path}, row {done}")
    for number, row in enumerate(sheets[sheet][done:], done + 1):
        cells = [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) for cell in row]
        if _has_data(cells, names):
            yield _text_row(f"{path}, row {number}", names, cells)


def _text_row(where: str, names: list[str], cells: list[str]) -> Row:
    named = zip(names, cells, strict=False)
    return Row(where, {name: None if cell.strip() in _SPREADSHEET_ERRORS else cell for name, cell in named})


def _require_distinct(names: list[str], where: str) -> None:
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise GroundingError(f"{where}: two columns are called '{repeated[0]}'. Rename one.")


def _has_data(cells: list[str], names: list[str]) -> bool:
    """Whether a row is neither empty nor the header again."""
    return any(cell.strip() for cell in cells) and [column_name(cell) for cell in cells] != names


def _find_header(lines: list[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]] | None:
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES], 1):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
            names = [column_name(cell) for cell in cells]
            if is_header(names):
                return number, separator, names
    return None


def _delimited_rows(path: Path, lines: list[str], done: int, separator: str, names: list[str]) -> Iterator[Row]:
    """The rows after the first `done` lines."""
    _require_distinct(names, f"{path}, line {done}")
    while done < len(lines):
        where = f"{path}, line {done + 1}"
        cells, used = _parse_record(lines, done, separator, len(names))
        done += used
        if cells is None:
            yield Row(where, {}, "a quote is not closed; put the cell in double quotes and double those inside it")
        elif any(cell.strip() for cell in cells[len(names) :]):
            yield Row(where, {}, f"more cells than the header has; put cells that hold {separator!r} in double quotes")
        elif _has_data(cells, names):
            yield _text_row(where, names, cells + [""] * len(names))


def _parse_record(lines: list[str], first: int, separator: str, width: int) -> tuple[list[str] | None, int]:
    """The cells of the record that starts at line `first`, and how many lines it takes."""
    literal = lines[first].rstrip("\n").split(separator)
    if '"' not in lines[first]:
        return [cell.lstrip(" ") for cell in literal], 1
    # Tab and bar files are often written with no quoting at all, so there a stray quote is just text.
    may_be_unquoted = separator in "\t|" and len(literal) == width
    # Strict, because an unclosed quote would otherwise swallow the rows below it.
    rest = (lines[number] for number in range(first, len(lines)))
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return literal if may_be_unquoted else None, 1
    if may_be_unquoted and reader.line_num > 1 and lines[first + 1].count(separator) == width - 1:
        return literal, 1
    if reader.line_num > 1 and _are_separate_rows(lines[first : first + reader.line_num], separator, width):
        return None, 1
    return cells, reader.line_num


def _are_separate_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether lines that parse as one record are rows between two stray quotes, as in `"big dog` and `a 27"`.

    They are if they name files of one kind in the same column, or if each is a full row of text that ends in a number.
    """
    first, *others = rows = [[cell.strip().lower() for cell in line.split(separator)] for line in lines]
    if len(first) < width:
        return False
    # Separators inside the stray text shift the cells after it, so columns are counted from both ends.
    for column in range(-width, width):
        ending = _FILE_ENDING.search(first[column])
        if ending and any(len(row) >= width and row[column].endswith(f".{ending[1]}") for row in others):
            return True
    return width > 2 and all(len(row) == width and row[-1].isdigit() and not row[-2].isdigit() for row in rows)
