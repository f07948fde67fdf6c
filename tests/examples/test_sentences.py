"""Labelled files are read as they were meant or refused with the cause, and the tasks leak nothing."""

import numpy as np
import pytest

from examples.data import labelled, sentences, text

ROWS = [("Café, s\u2019il vous plaît.", "1"), ('He said "no".', "0"), ("Cats sit.", "1"), ("Sit cats.", "0")]
CSV = 'text,label\n"Café, s\u2019il vous plaît.",1\n"He said ""no"".",0\nCats sit.,1\nSit cats.,0\n'
SEMICOLONS = CSV.replace(",1", ";1").replace(",0", ";0").replace(",label", ";label")
COLA = "".join(f"ab01\t{label}\t{'*' * (label == '0')}\t{sentence}\n" for sentence, label in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
        return [(row.text, row.label) for row in labelled.read(tmp_path / "data", **options)]

    return read


SPELLINGS = {
    **{name: CSV.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "semicolons and decimal commas": "sep=;\n" + SEMICOLONS.replace(";1", ";1,0", 1),
    "quoted TSV": SEMICOLONS.replace(";", "\t"),
    "literal TSV, reordered": "Label \tid\tSENTENCE\n" + "".join(f"{y}\t7\t{x}\n" for x, y in ROWS),
    "title and blank rows": "My text, labelled\n,\n" + CSV.replace("\nCats", "\n\n,\nCats"),
    "quoted newline": CSV.replace("Cats sit.", '"Cats\nsit."'),
    "repeated header": CSV.replace("Cats", "text,label\nCats"),
    "floats": CSV.replace(",1", ",1.0", 1).replace(",0", ",0e+00", 1),
    "stray NUL": CSV.replace("Cats", "Ca\0ts"),
    "CoLA": COLA,
    "CoLA with a title and trailing tabs": "CoLA\n" + COLA.replace("\n", "\t\n"),
    "CoLA from a spreadsheet": COLA.replace('He said "no".', '"He said ""no""."'),
    "CoLA with semicolons": COLA.replace("\t", ";"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_way_of_saving_gives_the_same_rows(name, read):
    assert read(SPELLINGS[name]) == ROWS


@pytest.mark.parametrize(("header", "prefix"), [("", "ab01\t1\t\t"), ("label\ttext\n", "1\t")])
def test_unbalanced_quotes_in_a_tsv_do_not_join_rows(header, prefix, read):
    lines = ['"Open it.', "Between.", 'Close it."']
    assert read(header + "".join(f"{prefix}{line}\n" for line in lines)) == [(line, "1") for line in lines]


def test_columns_and_labels_can_be_named(read):
    options = {"text_column": "Body", "label_column": "is spam", "labels": ["Yes", "no"]}
    assert read("text,body,is_spam\nx,a,YES \nx,b,No\n", **options) == [("a", "yes"), ("b", "no")]
    assert read(CSV.partition("\n")[2], text_column="1", label_column="2") == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("text,label\n", "no rows"),
        (b"PK\x03\x04", "save or unpack it as CSV"),
        ("a,b\nx,1\n", "line 1, 'a,b', .* pass --text-column and --label-column"),
        ("text,sentence,label\nx,y,1\n", r"line 1: any of \['text', 'sentence'\] .* --text-column"),
        ("label,text\n1,Fine\n1,Well, no\n", "line 3, '1,Well, no', has 3 columns instead of 2; .* quotes"),
        (CSV + "More,N/A\nAnd more,N/A\n", "line 6 has no label, only 'n/a'"),
        (CSV + "Total,4\n", "line 6 is the only one with the label '4'; .* --labels"),
        (CSV + ",1\n", "line 6 has the label '1' and no text"),
        (CSV + '"Open,1\nMore,0\n', "line 6, '\"Open,1', has a stray quote"),
        (CSV + '"Open,1\nClose",0\n', "line 6 opens a quote that takes in other rows"),
        ('label,text\n0,A\n0,B\n0,"Open\n0,Close"\n', "line 4 opens a quote that takes in other rows"),
        ("ab01\t\t\tNo label.\n" + COLA, "line 1 has no label"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(content, message, read):
    with pytest.raises(labelled.FormatError, match=message):
        read(content)


@pytest.fixture(scope="module")
def task():
    return sentences.word_order_task(text.read(None).decode(), length=24)


def test_only_word_order_tells_the_held_out_classes_apart(task):
    tokens, targets, weights = task.held_out
    real, shuffled = tokens[targets == 1], tokens[targets == 0].reshape(8, -1, 24)
    assert len(tokens) > 3000
    assert weights[targets == 1].sum() == weights[targets == 0].sum()
    assert (np.sort(shuffled) == np.sort(real)).all()
    assert (shuffled != real).any(-1).all()
    assert (np.minimum(shuffled, sentences.UNKNOWN) == np.minimum(real, sentences.UNKNOWN)).all()


def test_capitals_and_punctuation_leave_no_trace():
    lines = [f"Word{i}, (the) cat's on a “Mat”." for i in range(50)]
    plain = [f"word{i} the cat s on a mat." for i in range(50)]
    first, second = (sentences.word_order_task(" ".join(source), 12).train.inputs for source in (lines, plain))
    np.testing.assert_array_equal(first, second)


def test_no_held_out_sentence_is_trained_on(task):
    assert not set(map(bytes, task.train.inputs)) & set(map(bytes, task.held_out.inputs))


def test_repeats_of_a_labelled_sentence_stay_on_one_side():
    rows = [labelled.Row(i, f"{'Big' if i % 2 else 'big'} w{i // 2}", "ab"[i // 2 % 2]) for i in range(200)]
    task = sentences.labelled_task(rows, None, length=8)
    assert len(task.train.inputs) + len(task.held_out.inputs) == 200
    assert not set(map(bytes, task.train.inputs)) & set(map(bytes, task.held_out.inputs))


def test_every_held_out_sentence_is_scored_once(task):
    tokens, _, weights = map(np.concatenate, zip(*task.held_out_batches(1000), strict=True))
    np.testing.assert_array_equal(tokens[weights > 0], task.held_out.inputs)


def test_a_batch_depends_only_on_the_seed_and_the_step(task):
    batch = task.training_batch(1, 2, 8)
    assert batch.targets.tolist() == [1] * 4 + [0] * 4
    np.testing.assert_array_equal(batch.inputs, task.training_batch(1, 2, 8).inputs)
    assert not np.array_equal(batch.inputs, task.training_batch(1, 3, 8).inputs)
    assert not np.array_equal(batch.inputs, task.training_batch(2, 2, 8).inputs)
