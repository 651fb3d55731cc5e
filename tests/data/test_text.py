import numpy as np
import pytest

from pipeline.data.samples import read_samples
from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import TextFile
from tests.data import speech
from tests.models import parse

ENCODER = "int64[b, n] input_ids, int64[b, n] attention_mask, int32[b, n] token_type_ids"
CLEAN = 'text,label\n"one, two",1\nthree,0\n'


def stream(folder, name, content, signature=ENCODER, batch=1, **settings):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = TextFile("texts", str(folder / name), side_files=speech.save_side_files(folder), **settings)
    return read_samples(data, parse(f"g ({signature}) => (y) {{ y = Identity(input_ids) }}"), batch=batch)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.CSV", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CLEAN.replace("\n", "\r")),
        ("a.csv", "\n;;\nid; Label ;Text;\n7;1.0;one, two;\n;;\n8; 0 ;three\n"),
        ("a.csv", "sep=;\ntext;label\none, two;1\nthree;0\n"),
        ("a.csv", 'text, label\n"one,\ntwo", positive\ntext, label\nthree, NEGATIVE'),
        ("a.tsv", "text\tlabel\none, two\t1\nthree\t0\n".encode("utf-16")),
        ("a.txt", "Text\tLabel\r\none, two\t1\r\nthree\t0\r\n".encode("utf-16")),
        ("a.txt", CLEAN),
        ("a.jsonl", '\ufeff{"text": "one, two", "label": 1, "tags": []}\n\n{"label": "negative", "Text": "three"}'),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_samples(tmp_path, name, content):
    samples = stream(tmp_path, name, content)
    assert [feed["input_ids"].tolist() for feed in samples] == [[[3, 2, 4]], [[5]]]
    assert samples.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\none, two,1\n", r"3 cells, and the header 2(?s:.*)line 2"),
        ("a.csv", 'text,label\n"one,1\ntwo,0\n', r"cannot be read(?s:.*)line 2"),
        ("a.csv", "My reviews\ntext,label\none,1\n", 'no column "text", only "my reviews"'),
        ("a.csv", "text,label\none,1\n,0\n", r'no "text"(?s:.*)line 3'),
        ("a.csv", "text,label\none,1\ncaf\xe9,0\n".encode("cp1252"), r"neither UTF-8(?s:.*)line 3"),
        ("a.csv", "text,text\none,two\n", "two columns"),
        ("a.csv", "text,label\n", "holds no text"),
        ("a.jsonl", '[{"text": "one"}]', "no JSON object"),
        ("a.jsonl", '{"text": ["one"]}', "is no text"),
        ("a.xlsx", "PK", "no kind of text"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(BuildError, match=message):
        stream(tmp_path, name, content)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("text,label\none,1\ntwo,\n", "line 3"),
        ("text,label\none,-1\n", '"-1", which is no class'),
        ("text,label\none,happy\n", '"happy", which is no class'),
        ("text,sentiment\none,1\n", 'no column "label"'),
    ],
)
def test_doubtful_labels_are_not_dropped_in_silence(tmp_path, content, problem):
    assert problem in stream(tmp_path, "a.csv", content).labels_problem.what
    unlabelled = stream(tmp_path, "a.csv", content, labels=False)
    assert unlabelled.labels is unlabelled.labels_problem is None


@pytest.mark.parametrize("first", ["Text, one and two", "text", "one\ttwo"])
def test_a_first_line_of_prose_is_no_header(tmp_path, first):
    assert len(list(stream(tmp_path, "a.txt", f"{first}\nthree\n"))) == 2


def test_texts_are_cut_and_padded_to_what_the_input_takes(tmp_path):
    lines = "one two three four\n\nfive\ntwo\n"
    first, last = stream(tmp_path, "a.txt", lines, batch=2, max_length=3)
    assert first["input_ids"].tolist() == [[3, 4, 5], [7, 0, 0]] and last["input_ids"].tolist() == [[4]]
    assert first["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]] and first["token_type_ids"].dtype == np.int32
    fixed = stream(tmp_path, "a.txt", lines, "int32[2, 2] input_ids")
    assert [feed["input_ids"].tolist() for feed in fixed] == [[[3, 4], [7, 0]], [[4, 0], [4, 0]]]
    assert [batch.names for batch in fixed.only([1]).batches()] == [["a.txt, line 4"]]


def test_the_tokenizer_is_asked_for_by_name(tmp_path):
    with pytest.raises(BuildError, match=r"needs the model's tokenizer\.json"):
        read_samples(TextFile("texts", "a.txt"), speech.language_model())


def test_a_model_with_no_limit_on_its_positions_gets_whole_texts(tmp_path):
    side_files = speech.save_side_files(tmp_path)
    (tmp_path / "config.json").write_text('{"max_position_embeddings": -1}')
    (tmp_path / "a.txt").write_text("one two")
    model = parse("g (int64[n, t] input_ids) => (y) { y = Identity(input_ids) }")
    (feed,) = read_samples(TextFile("texts", str(tmp_path / "a.txt"), side_files=side_files), model)
    assert feed["input_ids"].shape[1] >= 2
