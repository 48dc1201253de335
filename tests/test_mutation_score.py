"""The quick part of the mutation score. ``make mutation-score`` tries every mutant."""

import pytest

from scripts.mutation.mutants import SAVERS, mutants_of
from scripts.mutation.oracle import Harm, harm_of
from scripts.mutation.score import crash

MUTANTS = {str(mutant): mutant for saver in SAVERS for mutant in mutants_of(saver)}
HARMFUL = {
    "one_file: misdirect 2. flush at directory": Harm.POWER_CUT,
    "cautious: move 5. flush to place 1": Harm.IO_ERROR,
}
HARMLESS = ["cautious: swallow 7. flush"]


def test_every_mutant_differs_from_its_saver_and_from_the_others():
    assert len({mutant.source for mutant in MUTANTS.values()}) == len(MUTANTS) > 100
    kinds = {mutant.kind for mutant in MUTANTS.values()}
    assert kinds == {"unchanged", "drop", "move", "misdirect", "swallow"}


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("one_file: unchanged", None),
        ("one_file: drop 2. flush", Harm.POWER_CUT),
        ("one_file: drop 3. rename", Harm.UNDISTURBED),
        ("one_file: swallow 2. flush", Harm.IO_ERROR),
        ("pointer: drop 4. flush", Harm.POWER_CUT),
        ("pointer: drop 9. delete", None),
        ("folder: drop 1. delete", Harm.KILL),
    ],
)
def test_the_oracle_knows_the_textbook_mistakes(name, harm):
    assert harm_of(MUTANTS[name].source) is harm


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.long if harm is Harm.IO_ERROR else ())
        for name, harm in HARMFUL.items()
    ],
)
def test_a_mutant_that_can_lose_data_is_caught(name, tmp_path):
    assert harm_of(MUTANTS[name].source) is HARMFUL[name]
    answer, printed = crash(MUTANTS[name], tmp_path, ["--fault", HARMFUL[name]])
    assert answer == "unsafe", printed


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.long
def test_a_mutant_that_cannot_lose_data_is_not_blamed(name, tmp_path):
    assert harm_of(MUTANTS[name].source) is None
    answer, printed = crash(MUTANTS[name], tmp_path, ["--fault", "io-error"])
    assert answer == "safe", printed
