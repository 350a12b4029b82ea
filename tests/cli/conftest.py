import json

import pytest

from gradsan.cli import main


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scan(capsys):
    def run(*paths):
        status = main(["scan", "--json", *map(str, paths)])
        printed = json.loads(capsys.readouterr().out)
        assert printed["status"] == status
        return status, printed["files"]

    return run
