"""Text that is saved in Unicode comes back as it was, whatever it says."""

from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from basinscope.formats.text import decoded, normalised

PRINTABLE = st.characters(exclude_categories=["C"]) | st.sampled_from("\n\t <>x+-~{}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@settings(max_examples=300)
@given(st.text(PRINTABLE, min_size=1) | st.text(st.characters(min_codepoint=32, max_codepoint=126)))
@example("a <x> b <y> c")
@example('<meta charset="windows-1251"> is how the page begins')
@example('<meta charset="windows-1252"> is how the café’s page begins')
@example('<?xml version="1.0" encoding="gb18030"?> Привет')
@example("# -*- coding: cp1252 -*-\nname = 'café'")
@example("%PDF- is a signature, and so is GIF89a. Café")
def test_unicode_is_read_as_it_is(encoding, text):
    assert decoded(text.encode(encoding), Path("a.txt")) == normalised(text)
