import codecs

import pytest

from basinscope import BasinscopeError
from basinscope.studies.planning import plan_study
from tests.studies.toy import STUDY, Settings, Stride

TEXT = 'seeds = 5  # café\ndrift = 2\n\n[stride]\nshape = "uniform"\n'


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "settings.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return plan_study(STUDY, scale="cpu", out=tmp_path, config=path).settings

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.replace(" ", "\xa0"),
    ],
    ids=["plain", "notepad", "powershell", "pasted"],
)
def test_a_file_changes_only_what_it_names(read, content):
    assert read(content) == Settings(seeds=5, drift=2.0, stride=Stride(1.0, "uniform"))


def test_lists_tables_and_optional_values(read):
    settings = read("limit = 3\nwindow = [2, 4]\nrates.b = [3, 0.5]\n[[extras]]\nlength = 2")
    rates = {"a": (1.0,), "b": (3.0, 0.5)}
    assert settings == Settings(limit=3, window=(2, 4), rates=rates, extras=(Stride(2.0),))
    assert read('limit = "none"').limit is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sedes = 2", r"settings.toml: There is no setting sedes. Did you mean seeds\?"),
        ("length = 2", "Did you mean stride.length"),
        ("[stride]\nseeds = 2", r"no setting stride.seeds. Did you mean seeds\?"),
        ("[stride]\nlenght = 2", "Did you mean stride.length"),
        ("zzz = 2", "Choose from seeds, drift"),
        ("rates.c = [1]", "no setting rates.c"),
        ('seeds = "5"', 'is "5". It must be a valid integer. For example: seeds = 3'),
        ("seeds = 2.5", "a valid integer"),
        ("seeds = true", "a valid integer"),
        ("seeds = 0", "at least 1"),
        ("drift = nan", "must be a finite number"),
        ("verbose = 1", "a valid boolean. For example: verbose = false"),
        ("stride = 1", "stride is 1. It must be a table"),
        ('stride.shape = "unifrom"', "is \"unifrom\". It must be 'normal' or 'uniform'"),
        ("window = [1]", r"window\[1\] is missing.*window = \[0, 1\]"),
        ("rates.a = 1", r"must be a valid array. For example: rates.a = \[1.0\]"),
        ("rates.a = []", "at least one"),
        ("rates.a = [1, -1]", r"rates.a\[1\] is -1. It must be above 0"),
        ('[[extras]]\nshape = "normal"', r"extras\[0\].length is missing. Add it"),
        ("[[extras]]\nlength = 1\nshap = 2", r"extras\[0\].shap is 2. There is no such setting"),
        ("window = [1, 2, 3]", "at most 2 items"),
        ('seeds = "none"', 'is "none". It must be a valid integer'),
        ("seeds = 1979-05-27", 'is "1979-05-27". It must be a valid integer'),
        (f"window = [1, {2**63}]", "too large"),
        ("seeds: 2", "not valid TOML.*line 1"),
        ("# Привет, мир".encode("cp1251"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_fix(read, content, message):
    with pytest.raises(BasinscopeError, match=message):
        read(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(BasinscopeError, match="Cannot read the settings"):
        plan_study(STUDY, scale="cpu", out=tmp_path, config=tmp_path / "absent.toml")
