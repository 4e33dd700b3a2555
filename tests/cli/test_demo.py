import json
from pathlib import Path

from hf_dwm.cli import main


def test_demo_detects_only_the_model_trained_on_marked_data(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path / "demo"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["thief"]["verdict"] == "detected"
    # Not the verdict itself, which an unmarked model gets on up to 1 fresh key in 1,000.
    assert result["innocent"]["p_value"] > 1e-5
    assert Path(result["picture"]).is_file()
