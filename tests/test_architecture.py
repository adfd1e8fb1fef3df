"""The rules of `docs/architecture.md`."""

import re
from collections import Counter
from pathlib import Path

import pytest
from rig import python

import opreg

PACKAGE = Path(opreg.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
LAYERS = [
    "core",
    "formats",
    "runtime",
    "blocks",
    "operators",
    "backends",
    "fused",
    "models",
    "distributed",
    "compat",
    "tools",
]


def files_with(pattern):
    return {path.as_posix() for path, text in SOURCES.items() if re.search(pattern, text)}


def test_imports_point_one_way():
    for path, text in SOURCES.items():
        if len(path.parts) > 1:
            for imported in re.findall(r"from opreg\.(\w+)", text):
                assert LAYERS.index(imported) <= LAYERS.index(path.parts[0]), (path, imported)


def test_families_share_code_only_through_blocks():
    for path, text in SOURCES.items():
        if path.parts[0] == "operators" and len(path.parts) > 2:
            # `bare` holds more ops of the pointwise family, which only some chips load.
            own = {"bare", "pointwise"} if path.parts[1] == "bare" else {path.parts[1]}
            assert set(re.findall(r"opreg\.operators(?:\.| import )(\w+)", text)) <= own, path


def test_no_back_end_imports_another_and_no_op_names_one():
    for path, text in SOURCES.items():
        if path.parts[0] == "backends":
            assert set(re.findall(r"opreg\.backends\.(\w+)", text)) <= {path.parts[1]}, path
        if path.parts[0] == "operators":
            assert not re.search(r"(?i)nvidia|cuda|ascend(?!ing)|cambricon|\bamd\b", text), path


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"torch\._[A-Za-z]|\._destroy", "core/torch_private.py"),
        (r"triton\.(compiler|backends|runtime\.(build|driver|Autotuner))", "core/compiler.py"),
        (
            r"triton\.runtime import|triton\.runtime\.jit",
            "core/interpreter.py core/interpreter_memos.py",
        ),
        (r"triton\.runtime\.cache", "core/compiler.py core/triton_cache.py"),
        (r"\bR?Lock\(", "core/locks.py core/generators.py runtime/checks/findings.py"),
        (r'Library\("aten"', "runtime/patch.py runtime/bare/fallback.py"),
    ],
)
def test_private_apis_have_one_home(pattern, home):
    assert files_with(pattern) == set(home.split())


def test_no_subpackage_hides_a_public_name():
    assert not set(opreg.__all__) & {path.parts[0].removesuffix(".py") for path in SOURCES}


def test_completion_and_help_find_every_public_name():
    assert set(opreg.__all__) <= set(dir(opreg))


def test_tests_share_code_only_through_support():
    files = Path(__file__).parent.rglob("*.py")
    pattern = re.compile(r"^\s*(from|import) (tests\b|test_|conftest)", re.MULTILINE)
    assert [path.name for path in files if pattern.search(path.read_text())] == []


def test_importing_the_package_loads_no_triton():
    done = python("import sys, opreg, opreg.plugin; assert 'triton' not in sys.modules")
    assert done.returncode == 0, done.stderr


def test_no_two_test_files_share_a_name():
    """Ranks import a test's module by that name, and pytest could not collect both."""
    names = Counter(path.name for path in Path(__file__).parent.rglob("*.py"))
    assert [name for name, count in names.items() if count > 1] == []
