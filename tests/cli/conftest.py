from typing import NamedTuple

import pytest

from jaxrl.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments)])
        return Result(ended.value.code, *capsys.readouterr())

    return run
