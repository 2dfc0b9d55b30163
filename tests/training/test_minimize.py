import re
import runpy
import sys
from pathlib import Path

import pytest


def test_valley_example_converges_and_diverges(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(sys, "argv", ["valley.py", str(tmp_path / "valley.png")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/valley.py"), run_name="__main__")
    converging, diverging = re.findall(r"from (\S+) to (\S+)", capsys.readouterr().out)
    assert float(converging[1]) < float(converging[0]) / 100
    assert float(diverging[1]) > float(diverging[0])
    assert (tmp_path / "valley.png").read_bytes().startswith(b"\x89PNG")
