"""Reads labelled sentences from a TSV or CSV as people save one. What is ambiguous is an error, never a guess."""

import codecs
import collections
import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_DELIMITERS = "\t,;|"
_NAMES = {
    "text": {"text", "sentence", "review", "tweet", "message", "utterance"},
    "label": {"label", "class", "category", "target", "sentiment", "acceptable", "acceptability"},
}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}
_MOST_TITLE_LINES = 50
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_COLUMNS_HINT = "pass --text-column and --label-column: names in the header, or numbers from 1 if there is no header"


class FormatError(ValueError):
    """A file that cannot be read, or not in just one way."""


class Row(NamedTuple):
    """A sentence, its label in a normal form, and the line on which it starts."""

    line: int
    text: str
    label: str


class _Layout(NamedTuple):
    delimiter: str
    start: int  # The index of the first line of data.
    text: int
    label: int
    width: int
    header: list[str] | None = None
    is_cola: bool = False


def read(
    path: Path, text_column: str | None = None, label_column: str | None = None, labels: Sequence[str] = ()
) -> list[Row]:
    """The rows of a file in GLUE's CoLA layout, or with text and label columns under a header.

    Args:
      path: The file.
      text_column: A name in the header or, if there is none, a number from 1. By default, one of the usual names.
      label_column: Likewise.
      labels: The valid labels. By default any that occurs twice is, since a lone one is usually a typo or a total.
    """
    try:
        lines = list(io.StringIO(_decode(path.read_bytes()), newline=None))
        layout = _find_layout(lines, {"text": text_column, "label": label_column})
        rows = list(_rows(lines, layout))
        _check(rows, layout, {_label(label) for label in labels})
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from error
    except (FormatError, UnicodeError) as error:
        raise FormatError(f"{path}: {error}") from error
    return [row._replace(text=" ".join(row.text.split())) for row in rows]


def _decode(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise FormatError("this is a workbook or an archive; save or unpack it as CSV or TSV")
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        text = data.decode("utf-32")
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    elif data[:200].count(0) > len(data[:200]) / 8:  # UTF-16 without its mark.
        text = data.decode("utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be")
    else:
        text = "".join(_decode_line(number, line) for number, line in enumerate(data.splitlines(True), start=1))
    return unicodedata.normalize("NFC", re.sub("[\ufeff\0\x1a]", "", text))


def _decode_line(number: int, line: bytes) -> str:
    # Line by line, because files get appended to by different programs.
    for encoding in ("utf-8", "cp1252"):
        try:
            return line.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise FormatError(f"line {number}, {line[:60]!r}, is neither UTF-8 nor Windows-1252; save the file as UTF-8")


def _name(cell: str) -> str:
    return " ".join(cell.replace("_", " ").casefold().split()).strip("#: ")


def _label(cell: str) -> str:
    """One spelling for each label: `Yes ` is `yes`, and `1.0` and `1,0` are `1`."""
    label = " ".join(unicodedata.normalize("NFKC", cell).casefold().replace("\N{MINUS SIGN}", "-").split())
    whole = re.fullmatch(r"'?([-+]?\d{1,18})(?:[.,]0+)?(?:e\+?0+)?", label)
    return str(int(whole[1])) if whole else label


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])


def _is_blank(line: str) -> bool:
    return not line.strip(f'{_DELIMITERS}" \n\xa0')


def _is_cola(cells: list[str]) -> bool:
    """Whether these are a source, 0 or 1, the source's own mark (none, `*` or `??`), and a sentence."""
    has_four = len(cells) >= 4 and bool(cells[3]) and not any(cells[4:])
    return has_four and _label(cells[1]) in ("0", "1") and not re.search(r"\w", cells[2])


def _find_layout(lines: list[str], columns: dict[str, str | None]) -> _Layout:
    top = [(index, line) for index, line in enumerate(lines) if not _is_blank(line)][:_MOST_TITLE_LINES]
    if not top:
        raise FormatError("the file is empty")
    if numbers := [int(column) for column in columns.values() if column and column.isdecimal()]:
        if len(set(numbers) - {0}) != 2:
            raise FormatError(f"got the columns {columns}, which must be two different names or numbers from 1")
        return _numbered_layout(top, *numbers)
    names = {role: {_name(column)} if column else _NAMES[role] for role, column in columns.items()}
    for index, line in top:
        for delimiter in _DELIMITERS:
            header = [_name(cell) for cell in _cells(line, delimiter)]
            if _is_cola(header) and not any(columns.values()):
                # Lines above it with as many columns are data too: a mistake in them must not pass for a title.
                start = next(i for i, above in top if any(_cells(above, delimiter)[2:]))
                return _Layout(delimiter, start, text=3, label=1, width=4, is_cola=True)
            found = {role: [i for i, name in enumerate(header) if name in names[role]] for role in names}
            if all(found.values()) and found["text"] != found["label"]:
                for role, places in found.items():
                    if len(places) > 1:
                        raise FormatError(
                            f"line {index + 1}: any of {[header[i] for i in places]} could be the {role}; "
                            f"choose one with --{role}-column, and rename it if its name is repeated"
                        )
                return _Layout(delimiter, index + 1, found["text"][0], found["label"][0], len(header), header)
    raise FormatError(
        f"line {top[0][0] + 1}, {top[0][1].strip()[:80]!r}, is not in CoLA's layout, and no header has one of "
        f"{sorted(names['text'])} and one of {sorted(names['label'])}; {_COLUMNS_HINT}"
    )


def _numbered_layout(top: list[tuple[int, str]], text: int, label: int) -> _Layout:
    index, first = top[0]
    fitting = [d for d in _DELIMITERS if len(_cells(first, d)) >= max(text, label)]
    if len(fitting) > 1:  # A comma may be just part of a sentence.
        fitting = ["\t"] if "\t" in fitting else [d for d in fitting if all(d in line for _, line in top)]
    if len(fitting) != 1:
        raise FormatError(
            f"line {index + 1}, {first.strip()[:80]!r}, does not have {max(text, label)} columns "
            "with one clear separator; check the column numbers, or add a header"
        )
    return _Layout(fitting[0], index, text - 1, label - 1, len(_cells(first, fitting[0])))


def _records(lines: list[str], layout: _Layout) -> list[tuple[int, list[str]]]:
    """Each record's line number and cells."""
    body = lines[layout.start :]
    if layout.delimiter == "\t":
        # GLUE writes a quote as it is, and spreadsheets quote the cell. A spreadsheet leaves no quote outside one.
        records = [(n, line.rstrip("\n").split("\t")) for n, line in enumerate(body, layout.start + 1)]
        quoted = [cell for _, cells in records for cell in cells if '"' in cell]
        is_aligned = len({len(cells) for _, cells in records if "".join(cells).strip()}) == 1
        could_be_quoting = all(_QUOTED.fullmatch(cell.strip()) for cell in quoted)
        if layout.is_cola:  # A sentence that is all in quotes is no sign of a spreadsheet.
            is_literal = not (could_be_quoting and (body[0][0] == '"' or any('""' in cell for cell in quoted)))
        else:
            is_literal = is_aligned and not could_be_quoting
        if is_literal:
            return records
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, body))))
    reader = csv.reader(body, delimiter=layout.delimiter, skipinitialspace=True, strict=True)
    records, number = [], layout.start + 1
    try:
        for cells in reader:
            records.append((number, cells))
            number = layout.start + reader.line_num + 1
    except csv.Error as error:
        raise FormatError(
            f"line {number}, {lines[number - 1].strip()[:80]!r}, has a stray quote; "
            "put the whole cell in quotes, and double those inside it"
        ) from error
    return records


def _rows(lines: list[str], layout: _Layout) -> Iterator[Row]:
    records = [(number, cells) for number, cells in _records(lines, layout) if "".join(cells).strip()]
    shortest = min((len(cells) for _, cells in records), default=0)
    for number, cells in records:
        if [_name(cell) for cell in cells] == layout.header:  # Files that were joined repeat it.
            continue
        is_long = len(cells) > max(layout.width, shortest) or "".join(cells[layout.width :]).strip()
        if is_long or len(cells) <= max(layout.text, layout.label):
            raise FormatError(
                f"line {number}, {lines[number - 1].strip()[:80]!r}, has {len(cells)} columns instead of "
                f"{layout.width}; fix or delete it, and put quotes around a cell that contains {layout.delimiter!r}"
            )
        yield Row(number, cells[layout.text], _label(cells[layout.label]))


def _check(rows: list[Row], layout: _Layout, valid: set[str]) -> None:
    if not rows:
        raise FormatError("there are no rows under the header")
    counts = collections.Counter(row.label for row in rows)
    for line, text, label in rows:
        if not text.strip():
            raise FormatError(f"line {line} has the label {label!r} and no text; fill it in or delete the row")
        if label in _MISSING - valid:
            raise FormatError(f"line {line} has no label, only {label!r}; fill it in or delete the row")
        if valid and label not in valid:
            raise FormatError(f"line {line} has the label {label!r}; change it to one of {sorted(valid)}")
        if not valid and counts[label] == 1:
            raise FormatError(
                f"line {line} is the only one with the label {label[:80]!r}; fix or delete it, "
                f"or list the classes with --labels. If the columns are mistaken, {_COLUMNS_HINT}"
            )
        if "\n" in text:
            # Two stray quotes make one cell of the rows between them. Put back, the cell's first line is a whole row.
            parts = text.split("\n")[0 if layout.text < layout.label else -1].split(layout.delimiter)
            place = layout.label - layout.text - (layout.text > layout.label)
            if -len(parts) <= place < len(parts) and _label(parts[place]) in counts:
                raise FormatError(
                    f"line {line} opens a quote that takes in other rows, {text[:80]!r}; "
                    "close it, or remove the line breaks if this is one sentence"
                )
