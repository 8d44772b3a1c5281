"""The sequence examples run from end to end."""

import re

import pytest

TEXT = "Zoë's ox ate 3 figs.\n" * 250


def test_speakers_learns(run_example):
    printed = run_example("speakers.py", "--steps", 150)
    assert float(re.search(r"accuracy ([\d.]+)%", printed)[1]) > 90


def test_the_speakers_relevance_beats_a_random_order(run_example):
    printed = run_example("explain_speakers.py", "--steps", 60)
    areas = [float(area) for area in re.findall(r": (-?\d+\.\d+)$", printed, re.MULTILINE)]
    assert areas[0] > 2 * areas[2] > 0


def test_copy_task_runs(run_example):
    assert "Length 20: " in run_example("copy_task.py", "--steps", 2)


def test_characters_learns_a_file_from_windows(run_example, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    printed = run_example("characters.py", path, "--steps", 25, "--temperature", 0, "--length", 30)
    assert printed.startswith(TEXT[:50])


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (TEXT.encode("latin-1"), [], "--encoding"),
        (b"short", [], "has 5 characters"),
        (TEXT.encode(), ["--prompt", "fig!"], "['!']"),
    ],
    ids=["encoding", "short", "prompt"],
)
def test_characters_names_the_cause(run_example, tmp_path, capsys, content, options, cause):
    path = tmp_path / "text.txt"
    path.write_bytes(content)
    with pytest.raises(SystemExit):
        run_example("characters.py", path, *options)
    assert cause in capsys.readouterr().err
