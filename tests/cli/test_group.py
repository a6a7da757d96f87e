import click
import pytest
from click.testing import CliRunner

from wsqueue import DatabaseError
from wsqueue.cli import main
from wsqueue.cli.group import Group


@pytest.mark.parametrize("arguments", [["--loud"], ["nonsense"], ["demo", "--loud"]])
def test_a_wrong_command_line_is_one_line_that_points_to_the_help(arguments):
    result = CliRunner().invoke(main, arguments)
    [line] = result.output.splitlines()
    assert result.exit_code == 2
    assert arguments[-1] in line and "--help" in line


@pytest.mark.parametrize("kind", [DatabaseError, ValueError, OSError])
def test_a_failure_is_one_line_that_is_safe_for_a_terminal(kind):
    def fail():
        raise kind("first\n  second \x1b[2J")

    result = CliRunner().invoke(Group(commands=[click.Command("fail", callback=fail)]), ["fail"])
    assert (result.exit_code, result.output) == (1, "Error: first second \\x1b[2J\n")


@pytest.mark.parametrize(
    "dsn", ["postgresql://u:a@hunter2@db/shop", "postgresql://db?password=hunter2", "host=db password=hunter2"]
)
def test_a_misplaced_dsn_is_quoted_without_its_password(dsn):
    output = CliRunner().invoke(main, ["demo", dsn]).output
    assert "db" in output and "hunter2" not in output


def test_with_no_command_it_lists_them():
    assert "\n  demo " in CliRunner().invoke(main, []).output
