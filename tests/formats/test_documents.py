"""The reader beneath config and workload files."""

from pathlib import Path

import pytest
import torch
import yaml

from opreg import ConfigError
from opreg.formats.config.document import read_document
from opreg.formats.config.layers import shipped_folder
from opreg.formats.config.value import Value


@pytest.fixture
def read(tmp_path):
    def read(text, **limits):
        (tmp_path / "a.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_document(tmp_path / "a.yaml", **limits)

    return read


def test_it_reads_what_pyyaml_does(read):
    odd = """
        a: &a {x: 1, y: [~, yes, 0x10, 089, 1_000, -.inf, 1.5e+3, '7', !!str 8, 2026-01-02]}
        b: &b {x: &n 2, z: *n}
        c: {<<: [*a, *b], y: own}
        d: |
          two
          lines
    """
    for text in (odd, "", *map(Path.read_text, shipped_folder().rglob("*.yaml"))):
        assert read(text) == yaml.load(text, yaml.CSafeLoader)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1 # café\n".encode("cp1252"), "not UTF-8 text .*save it as UTF-8"),
        ("a: 1\n---\nb: 2", "line 2: a second document"),
        ("a:\n  - {b: 1, ' B': 2}", "line 2: key ' B' appears twice"),
        ("a: b\n\tc: d", "line 2.*indent with spaces"),
        ("a:\xa01\nb: 2".encode("utf-16"), "no-break space"),
        ("```yaml\na: 1\n```", "Markdown fence"),
        ("a: &a [*a]", r"\*a comes before the end of any &a"),
        ("a: {<<: 1}", "only keys and values can be merged"),
        ("{[1]: 2}", "where a key belongs"),
        ("a: !!bool maybe", "'maybe' is no valid bool"),
        ("a: 2026-13-45", "is no valid timestamp"),
        ("a: !!python/name:os.system ''", "tag !!python/name:os.system is not read"),
        ("a: !!python/tuple [1]", "tag !!python/tuple is not read"),
        (f"a: &a {'[' * 9}{']' * 9}\nb: {'[' * 9}*a{']' * 9}", "line 2: nested more than 16"),
        pytest.param(f"[&a {'x' * 2**19}{', *a' * 99}]", "aliases expanded", id="long text"),
    ],
)
def test_the_message_names_the_cause(read, text, message):
    with pytest.raises(ConfigError, match=f"(?s)a.yaml: .*{message}"):
        read(text)


def test_limits_are_the_callers(read):
    assert read("[1, 2]", max_bytes=6, max_values=3) == [1, 2]
    with pytest.raises(ConfigError, match="limit of 5 bytes"):
        read("[1, 2]", max_bytes=5)
    with pytest.raises(ConfigError, match="more than 2 values"):
        read("[1, 2]", max_values=2)


def test_a_long_number_stays_text(read):
    """YAML's base 60 takes quadratic time."""
    assert read("1:" * 999 + "1") == "1:" * 999 + "1"


@pytest.mark.parametrize(
    ("kind", "spellings", "meaning"),
    [
        ("count", "[4000, '4000', ' 4000 ', 04000, 4_000, '4_000', 4000.0, 4e3, '4.0E+3']", 4000),
        ("counts", "[[2, 3], ['2', 3.0]]", (2, 3)),
        ("flag", "[true, 'True', tRUE, yes, 'yes', 'ON']", True),
        ("dtype", "[bf16, BF16, bfloat16, torch.bfloat16, Torch.BFloat16]", torch.bfloat16),
        ("dtype", "[fp16, half, torch.half, float16]", torch.float16),
        ("is_null", "[~, null, 'null', None, '']", True),
    ],
)
def test_spellings(read, kind, spellings, meaning):
    for item in Value(read(spellings), Path("a.yaml")).items():
        assert getattr(item, kind)() == meaning


@pytest.mark.parametrize(
    ("kind", "spellings"),
    [
        ("count", "[-1, 1.5, '4,000', 4k, true, .nan, .inf, 1e999999999, ~, [1]]"),
        ("counts", "[[1, -1], [true], {a: 1}]"),
        ("flag", "[maybe, 2, [true]]"),
        ("dtype", "[bf17, 16, nn, [bf16]]"),
    ],
)
def test_what_spells_nothing_is_located(read, kind, spellings):
    for index, item in enumerate(Value(read(spellings), Path("a.yaml")).items()):
        with pytest.raises(ConfigError, match=f"a.yaml: at {index}"):
            getattr(item, kind)()
