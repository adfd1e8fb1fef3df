"""What the docs of opreg 0.1.0 show keeps working.

Its examples of a kernel and of a vendor are run beside today's, and its files are in `formats/`.
"""

import pkgutil
import re
import runpy
from inspect import Parameter, signature
from pathlib import Path

import pytest
import torch
import yaml

import opreg
from opreg.runtime import environment
from opreg.runtime.scopes import Options
from opreg.tools.cli import main

RELEASED = Path(__file__).with_name("released")
PROMISED = yaml.safe_load((RELEASED / "promised.yaml").read_text())


@pytest.mark.parametrize(("name", "parameters"), PROMISED["names"].items(), ids=PROMISED["names"])
def test_a_name_takes_the_arguments_that_it_did(name, parameters):
    found = pkgutil.resolve_name(name)
    if not parameters:
        return
    now = {key: each for key, each in signature(found).parameters.items() if key != "self"}
    promised = {key: rest for key, *rest in (each.split("=") for each in parameters.split(", "))}
    by_position = list(promised)[: [*promised, "*"].index("*")]
    positional = [key for key, each in now.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional[: len(by_position)] == by_position
    promised.pop("*", None)
    for key, default in promised.items():
        assert key in now
        if default:
            assert now[key].default is not Parameter.empty, key
            assert default[0] in ("...", repr(now[key].default)), key
    signature(found).bind(**dict.fromkeys(signature(found).parameters.keys() & {"self", *promised}))


@pytest.mark.parametrize(("command", "flags"), PROMISED["commands"].items())
def test_a_command_has_its_flags(capsys, command, flags):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(flags.split()) <= set(re.findall(r"--?[\w-]+", capsys.readouterr().out))


def test_options_and_their_variables_are_read():
    assert set(PROMISED["options"].split()) <= set(Options.__annotations__)
    assert set(PROMISED["variables"]) <= {environment.DISABLE, *environment.VARIABLES.values()}


def test_ops_and_rows_have_their_names_and_fields():
    with opreg.use(simulate=True, include=["cat"]), opreg.record() as log:
        opreg.cat([torch.ones(3)] * 2)
        ops = opreg.ops()
    assert set(PROMISED["ops"].split()) <= set(ops)
    for kind, found in (("op", ops["cat"]), ("row", log.rows[0])):
        assert [field for field in PROMISED[kind].split() if not hasattr(found, field)] == []


@pytest.mark.parametrize("schema", PROMISED["schemas"])
def test_a_registered_op_has_its_schema(schema):
    pkgutil.resolve_name("opreg.distributed")
    name = schema.removeprefix("opreg::").partition("(")[0]
    assert str(getattr(torch.ops.opreg, name).default._schema) == schema


@pytest.mark.parametrize("example", ["moe_training.py", "engram_training.py"])
def test_a_training_example_learns(capsys, example):
    runpy.run_path(str(RELEASED / "examples" / example), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", capsys.readouterr().out)]
    assert losses[-1] < 0.9 * losses[0]
