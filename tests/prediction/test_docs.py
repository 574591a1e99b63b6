import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from hypermix_fast.cli import app

PAGE = Path(__file__).parents[2] / "docs" / "predict.md"


def test_the_examples_run_with_a_small_model(model, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {"photos/bolt": "red", "photos/nut": "blue", "more-photos": "red", "other-photos": "other"}
    for seed, (folder, colour) in enumerate((folders | {"new-photos": "blue"}).items()):
        write(Path(folder), colour, 4, seed)
    page = re.sub(r"timm:[\w.]+", model.as_posix(), PAGE.read_text(encoding="utf-8"))
    for language, code in re.findall(r"(?s)```(sh|python)\n(.*?)```", page):
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            result = CliRunner().invoke(app, shlex.split(line)[1:])
            assert result.exit_code == 0, (line, result.exception)
    assert Path("sheet.html").is_file()
    assert Path("my-classifier/classifier.npz").is_file()
