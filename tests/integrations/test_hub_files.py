"""Text and tables as people save them."""

import csv
import gzip
import io
import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from basinscope import BasinscopeError, BasinscopeWarning
from basinscope.integrations.hub.columns import Classes, read_documents, read_labelled, read_prose
from basinscope.integrations.hub.text import read_passages, read_text

STORY = "The café opened at nine.\nNobody came, so “we” left."
CLASSES = Classes(["NEGATIVE", "POSITIVE"])
ROWS = [(("Warm, and funny",), 1), (("Dull",), 0)]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "content",
    [
        *(
            STORY.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
        *(STORY.replace("\n", end) + end for end in ("\n", "\r\n", "\r", "\r\r\n")),
        unicodedata.normalize("NFD", STORY),
        STORY.replace(" ", "\xa0"),
        STORY + "\r\n\x1a",
        gzip.compress(STORY.encode(), mtime=0),
    ],
    ids=range(13),
)
def test_text_is_the_same_however_it_was_saved(saved, content):
    assert read_text(saved(content)) == STORY


def test_an_old_encoding_is_never_guessed_in_silence(saved):
    with pytest.warns(BasinscopeWarning, match="Windows-1252"):
        assert read_text(saved(STORY.encode("cp1252"))) == STORY
    russian = saved("Привет, мир".encode("cp1251"))
    with pytest.raises(BasinscopeError, match="name its encoding"):
        read_text(russian)
    assert read_text(russian, encoding="cp1251") == "Привет, мир"


def test_a_limit_may_fall_inside_a_character(saved):
    assert read_text(saved(STORY), limit=44) == "The café opened at nine.\nNobody came, so"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \r\n", "is empty"),
        (b"PK\x03\x04rest", "Excel"),
        (b"some text and one \0 in it", "zero bytes"),
        (STORY.encode() + b"\xe9.", "not UTF-8"),
        (gzip.compress(STORY.encode(), mtime=0)[:-12], "Cannot read"),
    ],
    ids=range(5),
)
def test_what_is_not_text_is_refused(saved, content, message):
    with pytest.raises(BasinscopeError, match=message):
        read_text(saved(content))


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Warm, and funny",1\nDull,0',
        "\ufeffText ;LABEL\r\nWarm, and funny;1,0\r\n;\r\nDull;0,0\r\n",
        "label\tsentence\n1.0e+00\tWarm, and funny\n0.0\tDull\n",
        "sep=|\ntext|label\nWarm, and funny|TRUE\nDull|FALSE\n",
        'Reviews, May\n\ntext, label,\n"Warm, and funny", positive,\nDull, Negative.,\n',
        ',review,sentiment\n0,"Warm, and funny",1\n,review,sentiment\n1,Dull,0\n',
        '"Warm, and funny",1\nDull,0\n',
        "Warm, and funny;positive\nDull;negative\n",
        'Nr,Kritik,Urteil\n7,"Warm, and funny",1\n8,Dull,0\n',
    ],
    ids=range(9),
)
def test_a_table_is_the_same_however_it_was_saved(saved, content):
    assert read_labelled(saved(content), CLASSES) == ROWS


def test_json_lines(saved):
    lines = '{"text": "Warm, and funny", "label": 1}\n\n{"label": 0, "text": "Dull"}\n'
    assert read_labelled(saved(lines, "data.jsonl"), CLASSES) == ROWS
    assert read_documents(saved(lines, "data.jsonl"), text_column=None, encoding=None) == [
        "Warm, and funny",
        "Dull",
    ]


RECORDS = [{"text": text.replace(" ", "\xa0"), "label": label} for (text,), label in ROWS]


@pytest.mark.parametrize("name", ["data.json", "data.jsonl", "data.txt", "data.csv", "data"])
@pytest.mark.parametrize(
    "content",
    [
        "\n".join(map(json.dumps, RECORDS)),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
        json.dumps(RECORDS, indent=1),
    ],
    ids=["lines", "indented", "array"],
)
def test_json_is_known_by_its_content(saved, content, name):
    assert read_labelled(saved(content, name), CLASSES) == ROWS
    assert prose_in(saved(content, name)) == "Warm, and funny\n\nDull"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_passages_come_from_all_over_a_large_file(saved, encoding, pack):
    text = "".join(f"Line {number} of the café's menu \U0001f60a.\n" for number in range(2000))
    passages = read_passages(saved(pack(text.encode(encoding))), 10, 60, seed=0)
    tenths = [round(10 * text.index(passage) / len(text) - 0.5) for passage in passages]
    assert tenths == pytest.approx(range(10), abs=1)


def prose_in(path):
    return read_prose(path, 1, 1000, 0, text_column=None, encoding=None)[0]


def test_a_table_is_told_from_prose_by_its_header(saved):
    assert prose_in(saved("id;text\n1;Warm\n2;Dull", "export.txt")) == "Warm\n\nDull"
    for prose in (STORY, "[Enter Hamlet]\nWords.", "Well, text, then.\nA line.\nAnd one, more."):
        assert prose_in(saved(prose, "book.txt")) == prose


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": {"0": "Warm", "1": "Dull"}}', "line 1: the text is a JSON list or object"),
        ('{"data": [{"text": "Warm"}]}', "no evident text column"),
        ('["Warm", "Dull"]', "line 1: not a JSON object"),
        ('{"text": "Warm"}\n{"text": "Du', "line 2: not a JSON object"),
        ('[{"text": "Warm"},', "cut short"),
    ],
)
def test_other_json_is_not_read_as_prose(saved, content, message):
    with pytest.raises(BasinscopeError, match=message):
        prose_in(saved(content, "data.txt"))


def test_a_tsv_that_quotes_nothing_loses_no_row(saved):
    path = saved('text\tlabel\n"Never again\t0\nA "gem", truly\t1\n')
    assert read_labelled(path, CLASSES) == [(('"Never again',), 0), (('A "gem", truly',), 1)]


def test_pairs_and_chosen_columns(saved):
    path = saved("premise,hypothesis,label,mine\nA,B,1,bad\n")
    assert read_labelled(path, CLASSES) == [(("A", "B"), 1)]
    own = Classes(["bad", "good"], numbered=False)
    chosen = read_labelled(path, own, text_column="hypothesis,premise", label_column="Mine")
    assert chosen == [(("B", "A"), 0)]


def test_a_cell_may_exceed_the_csv_modules_limit(saved):
    limit = csv.field_size_limit()
    assert read_labelled(saved(f"text,label\n{'a' * 2 * limit},1"), CLASSES)[0][1] == 1
    assert csv.field_size_limit() == limit


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    texts=st.lists(st.text(',;|\t"\n aé', max_size=8).map("x{}x".format), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, texts, delimiter, quoting):
    content = io.StringIO()
    rows = [("text", "label"), *((text, 1) for text in texts)]
    csv.writer(content, delimiter=delimiter, quoting=quoting).writerows(rows)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(content.getvalue().encode())
    assert read_labelled(path, CLASSES) == [((text,), 1) for text in texts]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nFine,1\nDull,2", "line 3: the label '2'"),
        ("text,label\nFine,1\nDull,-1", "line 3: the label '-1'"),
        ('text,label\n"Two\nlines",1\nDull,', "line 4: no label"),
        ("text,label\n,1", "line 2: no text"),
        ("text,label\nWarm, and funny,1", "line 2: 3 cells"),
        ('text,label\n"Warm,1\nDull,0', "line 2: a quoted cell"),
        ("text,label\n", "no rows"),
        ("text,text,label\na,b,1", "two columns named 'text'"),
        ("title,summary,label\na,b,1", "text_column=NAME"),
        ("Just a story.\nWith no labels.", "label_column=NAME"),
    ],
)
def test_a_table_that_is_unclear_says_where(saved, content, message):
    with pytest.raises(BasinscopeError, match=message):
        read_labelled(saved(content), CLASSES)
