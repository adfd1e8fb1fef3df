"""The survey of common models, run small in this process. No time is judged here."""

from math import inf

import pytest
from in_process import team_in_process

from opreg.tools.bench import survey
from opreg.tools.bench.budget import Budget

pytest.importorskip("transformers")


@pytest.mark.filterwarnings("ignore:opreg found no accelerator")
def test_each_round_has_a_new_length_and_both_sides(monkeypatch):
    lengths = []

    def inputs(number):
        given = survey.text(1, 2, number)
        lengths.append(given["input_ids"].shape[1])
        return given

    monkeypatch.setenv("TRITON_CACHE_DIR", "")
    small = {"num_hidden_layers": 1, "hidden_size": 12, "intermediate_size": 8}
    subjects = {"BERT": survey.Subject("bert", inputs, small)}
    rows = list(survey.survey(team_in_process(monkeypatch), Budget(inf), subjects, rounds=2))
    assert [row["job"] for row in rows] == ["training", "inference"]
    assert lengths == [2, 2, *[2, 91, 2, 91, 2, 91, 180, 2, 180, 2, 180] * 2]
    assert "| BERT  | inference |" in survey.survey_table(rows)
