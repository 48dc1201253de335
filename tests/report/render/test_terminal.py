import re
import shlex
import subprocess

import pytest

from durabench.records.schema import BankFacts
from durabench.records.sizes import GIB
from durabench.report.analysis.goodput import TrainingJob
from durabench.report.load.results import load_results
from durabench.report.render.terminal import recovery_summary, summary
from tests.report.canned import (
    DISK,
    MEMORY,
    awkward,
    control,
    crashed,
    crowded,
    loaded,
    printed,
    search,
    timings,
    typical,
    write,
)

TITLES = [
    "What to use",
    "What plain torch.save loses",
    "What a save costs",
    "How often to save (projected)",
    "What was not tested",
]


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("records", [typical, crowded])
def test_the_five_answers_come_first_and_in_order(tmp_path, records):
    lines = printed(summary(loaded(tmp_path, records())), width=100).splitlines()
    places = [lines.index(title) for title in [*TITLES, "Timings"]]
    assert places == sorted(places)
    assert places[4] < 50


def test_the_answers(tmp_path):
    text = words(printed(summary(loaded(tmp_path, typical()))))
    assert "durable+async durable stalls 100 ms durable in 800 ms" in text
    assert "durabench.save(state, path)" in text
    assert "loses the checkpoint loses the checkpoint loads wrong values" in text
    assert "durable+async 100 ms 900 ms 2 GiB 4 GiB" in text
    assert "Whether a drive honours flushes" in text


def first_screen(results):
    return words(printed(summary(results))).partition("Code to paste")[0].partition("Timings")[0]


def test_the_first_screen_uses_no_word_that_it_does_not_explain(tmp_path):
    bank = BankFacts(shape="llama3-8b", size_bytes=2 * GIB, tensors=9, scale=0.019)
    records = typical() + search("overwrite", "kill", ["lost"], "model")
    text = first_screen(loaded(tmp_path, records, bank=bank))
    assert re.findall(r"\b(?:live|block|model|bank)\b", text) == []
    assert "simulated at 4 MiB" in text
    assert "The stall is" in text
    assert "Goodput is" in text
    gap = search("durable", "kill", ["untested"], "model", detail="The model needs ptrace.")
    assert "The model simulates" in first_screen(loaded(tmp_path, records + gap))


@pytest.mark.parametrize(
    ("kill", "safe_after"), [("intact", "at once"), ("lost", "never"), ("untested", "unknown")]
)
def test_only_a_safe_strategy_is_said_to_be_safe_after_some_time(tmp_path, kill, safe_after):
    records = [DISK, *timings("overwrite", 0.6, 0.65), *crashed("overwrite", kill=kill)]
    assert f"plain torch.save 600 ms {safe_after} 32 MiB" in first_screen(loaded(tmp_path, records))


def test_the_projection_scales_to_the_users_job(tmp_path):
    results = loaded(tmp_path, [DISK, *timings("durable", 1), *crashed("durable")])
    text = words(printed(summary(results, TrainingJob(checkpoint_bytes=120 * GIB))))
    assert "durable 120 GiB 60.0 s 18.6 min 87.6%" in text


def test_memory_is_never_called_durable(tmp_path):
    text = printed(summary(loaded(tmp_path, typical(MEMORY))))
    assert "durable in" not in text
    assert "Durable  Restore" not in text
    assert " safe " not in text.partition("Timings")[2]
    assert "loses everything" in text
    assert text.count("intact if on a disk") == 2


def test_the_timing_table_gives_a_memory_target_its_level(tmp_path):
    text = words(printed(summary(loaded(tmp_path, typical(MEMORY)))))
    assert "durable unknown (volatile)" in text
    assert "overwrite unsafe (volatile)" in text


def test_an_unknown_is_not_blamed_on_too_few_states(tmp_path):
    network = DISK.model_copy(update={"filesystem": "nfs4"})
    records = [network, *timings("overwrite", 1, target=network), *crashed("overwrite", network)]
    text = words(printed(summary(loaded(tmp_path, records))))
    assert "no loss seen no loss seen no loss in 4 states, but unknown" in text


def test_the_scale_and_the_sampling_are_stated(tmp_path):
    bank = BankFacts(shape="llama3-8b", size_bytes=2 * GIB, tensors=9, scale=0.019)
    records = typical() + search("durable", "kill", ["intact"], "model", total=50)
    text = words(printed(summary(loaded(tmp_path, records, bank=bank))))
    assert "llama3-8b at its real size: the test checkpoint is 2 GiB, a scale of 0.019" in text
    assert "25 crash states tried, of 74" in text


def test_what_may_happen_is_kept_apart_from_what_did(tmp_path):
    def text(engine):
        records = [DISK, *search("x", "power-cut", ["intact", "lost"], engine, total=9)]
        return words(printed(recovery_summary(loaded(tmp_path, records))))

    assert "power-cut lost block at 4 MiB 2 of 9" in text("block")
    assert "lost in 1 of 2 states (did happen: block at 4 MiB)" in text("block")
    assert "power-cut may be lost model at 4 MiB" in text("model")
    assert "(may happen: model at 4 MiB)" in text("model")
    assert "Likely cause: The only copy of model.pt is overwritten in place. - Fix:" in text(
        "block"
    )


def test_a_failure_that_needs_no_fault_is_not_blamed_on_the_fault(tmp_path):
    records = [DISK, *control("x", "corrupt", detail="values of no step in a")]
    results = loaded(tmp_path, records + search("x", "kill", ["corrupt"] * 3))
    text = printed(recovery_summary(results))
    assert text.count("no snapshot") == 2
    assert "in place" not in text


def test_the_reason_for_an_untested_cell_and_a_cut_short_run(tmp_path):
    records = [DISK, *search("x", "power-cut", ["untested"], detail="No FUSE. Install fuse3.")]
    text = printed(recovery_summary(loaded(tmp_path, records, status=None)))
    assert text.startswith("Incomplete.")
    assert "No FUSE. Install fuse3." in text


@pytest.mark.parametrize("name", ["a b", "it's $(id) `x` 数据", "new\nline", "-dash", "long" * 40])
def test_a_shell_reads_the_replay_command_as_meant(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path / f"{name}.jsonl", [DISK, *search("x", "power-cut", ["lost"])])
    text = printed(recovery_summary(load_results([path.name])), width=60)
    (command,) = (line for line in text.splitlines() if "durabench replay" in line)
    script = f"durabench() {{ printf '%s\\0' \"$@\"; }}; {command}"
    heard = subprocess.run(["bash", "-c", script], capture_output=True, check=True, timeout=30)
    verb, file, state, _ = heard.stdout.decode().split("\0")
    assert (verb, state) == ("replay", "2"), shlex.quote(command)
    assert path.samefile(file)
    assert not file.startswith("-")


def test_a_state_that_cannot_be_rebuilt_gets_no_command(tmp_path):
    results = loaded(tmp_path, [DISK, *search("x", "kill", ["lost"])])
    assert "replay" not in printed(recovery_summary(results))


@pytest.mark.parametrize("report", [summary, recovery_summary])
def test_users_text_is_neither_markup_nor_an_escape(tmp_path, report):
    text = printed(report(loaded(tmp_path, awkward())), width=400)
    assert "\x1b" not in text
    assert r"\x1b[2J\n[red]数据" in text
