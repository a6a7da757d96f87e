import subprocess

import pytest
from click.testing import CliRunner

from wsqueue.cli import main


@pytest.fixture(autouse=True)
def never_a_default_database(monkeypatch, dsn):
    monkeypatch.setenv("WSQUEUE_DSN", dsn)


@pytest.fixture
def cli(schema):
    """Runs a command on the test's schema, checks how it ended, and returns what it printed. None is any failure."""

    def cli(*arguments, status=0, input=None):
        result = CliRunner().invoke(main, ["--schema", schema, *map(str, arguments)], input, catch_exceptions=False)
        assert result.exit_code in ((1, 2) if status is None else (status,)), result.output
        if result.output.startswith("Error: "):
            assert result.output.count("\n") == 1
        return result.output

    return cli


@pytest.fixture
def launch(spawn, schema):
    """Starts the real command. Its standard error is among its lines."""

    def launch(*arguments, **options):
        code = "import runpy; runpy.run_module('wsqueue', run_name='__main__')"
        return spawn(code, *arguments, stderr=subprocess.STDOUT, **options)

    return launch
