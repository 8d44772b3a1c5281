import runpy
import sys

import pytest

from tests.support import ROOT


@pytest.fixture
def run_example(monkeypatch, tmp_path, capsys):
    """Runs a script that draws one picture, and returns what it printed."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments):
        picture = tmp_path / "picture.png"
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--output", str(picture)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        assert picture.read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run
