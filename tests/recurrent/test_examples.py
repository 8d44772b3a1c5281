"""The sequence examples run from end to end, and the manual's code does what it says."""

import pathlib
import re
import runpy
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]
TEXT = "Zoë's ox ate 3 figs.\n" * 250


@pytest.fixture
def run_example(monkeypatch, tmp_path, capsys):
    def run(name, *arguments):
        picture = tmp_path / "picture.png"
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--output", str(picture)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        assert picture.read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run


def test_speakers_learns(run_example):
    printed = run_example("speakers.py", "--steps", 150)
    assert float(re.search(r"accuracy ([\d.]+)%", printed)[1]) > 90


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


@pytest.mark.parametrize("page", ["recurrent.md", "ntm.md"])
def test_manual(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
