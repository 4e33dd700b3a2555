import importlib
import sys
from pathlib import Path

import pytest

RECIPES = Path(__file__).parents[1] / "recipes"


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*.py")))
def test_recipe_imports_and_prints_help(name, monkeypatch, capsys):
    if name == "compare":
        pytest.importorskip("art", reason="needs the baselines extra")
    monkeypatch.syspath_prepend(RECIPES)
    module = importlib.import_module(name)
    if hasattr(module, "main"):
        monkeypatch.setattr(sys, "argv", [name, "--help"])
        with pytest.raises(SystemExit, match="0"):
            module.main()
        assert "usage:" in capsys.readouterr().out
