"""The server behind ``Broker.local``."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
import sqlalchemy

from tests.support import eventually
from tests.support.cluster import answers, workspace
from tests.support.docs import blocks
from wsqueue import DatabaseError
from wsqueue.postgres.connections import InternalConnection
from wsqueue.postgres.local import LocalServer, binaries
from wsqueue.postgres.local.account import SystemUser
from wsqueue.postgres.local.folder import Folder

USER = """
    import os, signal, sys
    from wsqueue.postgres.local import LocalServer
    signal.signal(signal.SIGINT, lambda *_: print("interrupted"))
    server = LocalServer(sys.argv[1])
    print(server.dsn)
"""


def sql(dsn, text):
    with psycopg.connect(dsn, autocommit=True) as connection:
        cursor = connection.execute(text)
        return cursor.fetchall() if cursor.description else None


def ps(column, pid):
    return subprocess.run(["ps", "-o", f"{column}=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()


def processes(folder):
    """The ids of the server and its keeper."""
    server = Folder(folder).server_pid()
    return server, int(ps("ppid", server))


def gone(*pids):
    return all(ps("stat", pid)[:1] in ("", "Z") for pid in pids)


@pytest.fixture(scope="module")
def template():
    folder = Path(tempfile.mkdtemp(dir=workspace()))
    with closing(LocalServer(folder)) as server:
        sql(server.dsn, "CREATE TABLE kept AS SELECT 'é'")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def empty():
    """A folder with a short path that no other user can enter."""
    with tempfile.TemporaryDirectory(dir=workspace()) as folder:
        yield Path(folder)


@pytest.fixture
def folder(empty, template):
    """A copy of a folder that has been used before."""
    return shutil.copytree(template, empty / "copy")


def test_data_is_kept_and_only_the_owner_can_reach_it(folder):
    with closing(LocalServer(folder)) as server:
        assert sql(server.dsn, "TABLE kept") == [("é",)]
        assert sql(server.dsn, "SELECT current_setting('listen_addresses'), current_setting('fsync')") == [("", "on")]
    for path in (folder.parent, folder, Folder(folder).path):
        assert (path.stat().st_uid, stat.S_IMODE(path.stat().st_mode)) == (os.geteuid(), 0o700)


def test_a_copy_that_lost_its_modes_is_closed_to_others_again(folder):
    Folder(folder).path.chmod(0o755)
    with closing(LocalServer(folder)):
        assert stat.S_IMODE(Folder(folder).path.stat().st_mode) == 0o700


def test_a_link_that_another_user_laid_is_not_followed(empty, monkeypatch):
    (ours := empty / "ours").mkdir()
    (link := Folder(empty).path).symlink_to(ours)
    real, theirs = Path.lstat, os.stat_result((stat.S_IFLNK, 0, 0, 1, os.geteuid() + 1, 0, 0, 0, 0, 0))
    monkeypatch.setattr(Path, "lstat", lambda path: theirs if path == link else real(path))
    with pytest.raises(DatabaseError, match="belongs to another user"):
        LocalServer(empty).close()
    assert list(ours.iterdir()) == []


def test_the_server_is_not_given_the_secrets_in_the_environment(folder, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2")
    with closing(LocalServer(folder)) as server:
        sql(server.dsn, "CREATE TABLE seen (line text); COPY seen FROM PROGRAM 'env | cut -d= -f1'")
        names = {name for (name,) in sql(server.dsn, "TABLE seen")}
    assert "PATH" in names and "API_TOKEN" not in names


def test_a_dsn_that_leads_through_tmp_accepts_only_a_server_of_the_right_user(folder):
    os.renames(folder, long := folder.parent / ("long/" * 40))
    with closing(LocalServer(long)) as server:
        assert psycopg.conninfo.conninfo_to_dict(server.dsn)["requirepeer"] == Folder(long).data.owner()
        assert sql(server.dsn, "TABLE kept") == [("é",)]


@pytest.mark.parametrize("name", ["short", "long/" * 40, "a b,c:'é\" $HOME"], ids=["short", "long", "odd"])
def test_from_any_path_the_dsn_suits_every_client_and_ignores_the_environment(folder, name, monkeypatch):
    os.renames(folder, folder.parent / name)
    monkeypatch.chdir(folder.parent)
    for variable, value in {"PGPORT": "1", "PGUSER": "x", "PGDATABASE": "x", "PGDATA": "x"}.items():
        monkeypatch.setenv(variable, value)
    with closing(LocalServer(name)) as server:
        for driver in ("psycopg", "psycopg2"):
            url = sqlalchemy.make_url(server.dsn).set(drivername=f"postgresql+{driver}")
            with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
                assert connection.scalar(sqlalchemy.text("SELECT count(*) FROM kept")) == 1
        psql = [binaries.find().folder / "psql", "-XAt", "-c", "SELECT count(*) FROM kept", server.dsn]
        assert subprocess.check_output(psql) == b"1\n"
    assert not os.path.lexists(Folder(name).symlink or "")


def test_the_server_goes_with_the_last_close_and_not_before(folder):
    (alias := folder.parent / "alias").symlink_to(folder)
    first, second = LocalServer(folder), LocalServer(alias)
    server, keeper = processes(folder)
    first.close()
    first.close()
    assert answers(second.dsn)
    second.close()
    assert gone(server)
    eventually(lambda: gone(keeper))


def test_processes_that_start_together_share_one_server_until_the_last_is_killed(empty, spawn):
    users = [spawn(USER + "    input()", empty) for _ in range(3)]
    [dsn] = {user.line(60) for user in users}
    pids = processes(empty)
    for user in users:
        os.killpg(user.pid, signal.SIGINT)  # as a terminal does
        assert user.line() == "interrupted"
        assert answers(dsn) and processes(empty) == pids
        user.end()
    eventually(lambda: gone(*pids))


def test_users_that_come_and_go_always_find_a_server(folder, soak):
    def visit(_):
        with closing(LocalServer(folder)) as server:
            sql(server.dsn, "INSERT INTO kept VALUES ('')")

    rounds = 300 if soak else 6
    with ThreadPoolExecutor(3) as threads:
        for _ in range(rounds):
            list(threads.map(visit, range(5)))
            assert Folder(folder).server_pid() is None
    with closing(LocalServer(folder)) as server:
        assert sql(server.dsn, "SELECT count(*) FROM kept") == [(1 + 5 * rounds,)]


def test_the_server_outlasts_its_object_and_the_hook_that_stops_services(folder, spawn):
    code = """
    import gc, psycopg2
    from tests.support.services import Toy
    dsn = server.dsn
    del server
    gc.collect()
    Toy(lambda run: run.stopping.wait() and print(psycopg2.connect(dsn).closed)).start()
    input()
    """
    child = spawn(USER + code, folder)
    child.line()
    pids = processes(folder)
    child.tell()
    assert child.finish() == ["0"]
    eventually(lambda: gone(*pids))


def test_a_forked_child_is_a_user_of_its_own(folder, spawn):
    code = """
    if os.fork() == 0:
        server.close()
        sys.exit()
    os.wait()
    print("the first child has left")
    input()
    if os.fork() == 0:
        input()
    server.close()
    """
    parent = spawn(USER + code, folder)
    dsn, _ = parent.line(), parent.line()
    assert answers(dsn)
    pids = processes(folder)
    parent.tell()
    assert parent.wait(30) == 0
    assert answers(dsn)
    parent.tell()
    eventually(lambda: gone(*pids))


def test_an_interrupted_start_leaves_no_server(folder, monkeypatch):
    def interrupt(*_, **__):
        eventually(lambda: answers(Folder(folder).dsn))
        raise KeyboardInterrupt

    monkeypatch.setattr(InternalConnection, "query", interrupt)
    with pytest.raises(KeyboardInterrupt):
        LocalServer(folder)
    assert Folder(folder).server_pid() is None


def test_a_killed_server_comes_back_while_it_has_users(folder):
    with closing(LocalServer(folder)) as server:
        killed, _ = processes(folder)
        os.kill(killed, signal.SIGKILL)
        eventually(lambda: gone(killed) and answers(server.dsn), timeout=40)
        assert sql(server.dsn, "TABLE kept") == [("é",)]


def test_a_server_whose_keeper_was_killed_is_neither_doubled_nor_left_running(folder):
    with closing(LocalServer(folder)):
        server, keeper = processes(folder)
        os.kill(keeper, signal.SIGKILL)
        eventually(lambda: gone(keeper))
        with closing(LocalServer(folder)):
            assert Folder(folder).server_pid() == server
    assert gone(server)


def test_a_pid_file_left_by_a_crash_is_no_obstacle_when_its_pid_is_in_use_again(folder, template):
    with closing(LocalServer(template)):
        shutil.copy(Folder(template).data / "postmaster.pid", Folder(folder).data)
        with closing(LocalServer(folder)) as server:
            assert sql(server.dsn, "TABLE kept") == [("é",)]


def test_data_that_another_server_has_open_is_left_alone(empty, cluster):
    Folder(empty).create()
    Folder(empty).data.symlink_to(cluster.folder)
    with pytest.raises(DatabaseError, match=r'"postmaster\.pid" already exists'):
        LocalServer(empty)
    assert cluster.sql("SELECT 1") == [(1,)]


def test_the_server_stops_when_its_folder_was_deleted_first(folder):
    with closing(LocalServer(folder)):
        pids = processes(folder)
        shutil.rmtree(folder)
    eventually(lambda: gone(*pids))


def test_it_works_for_an_ordinary_user_even_if_the_tests_run_as_root(empty):
    account = SystemUser()
    account.give(empty)
    code = "import sys, wsqueue; b = wsqueue.Broker.local(sys.argv[1]); print(b.publish('a', 1)); b.close()"
    assert subprocess.check_output(**account.launch(Path(sys.executable), "-c", code, str(empty))) == b"1\n"
    assert Folder(empty).path.stat().st_uid == Folder(empty).data.stat().st_uid != 0


def test_binaries_under_a_folder_that_others_cannot_enter_are_run(empty):
    (program := empty / "program").write_text("#!/bin/sh\nid -u\n")
    program.chmod(0o755)
    assert int(subprocess.check_output(**SystemUser().launch(program))) != 0
    assert stat.S_IMODE(empty.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("file", "text", "told"),
    [
        ("PG_VERSION", "9.6", r"made by PostgreSQL 9\.6.*pg_upgrade"),
        ("postgresql.auto.conf", "work_mem = lots", r"did not start.*contains errors.*server\.log"),
    ],
)
def test_data_that_cannot_be_served_is_explained(folder, file, text, told):
    (Folder(folder).data / file).write_text(text)
    with pytest.raises(DatabaseError, match=told):
        LocalServer(folder)


def test_a_folder_that_cannot_be_one_is_explained(empty):
    (empty / "file").touch()
    with pytest.raises(DatabaseError, match="Not a directory"):
        LocalServer(empty / "file")
    for mistake in ("", None):
        with pytest.raises((TypeError, ValueError), match="folder must"):
            LocalServer(mistake)


def test_missing_or_old_binaries_are_explained_with_the_cure(empty, monkeypatch):
    monkeypatch.setattr(binaries, "_candidates", lambda: [str(empty)])
    with pytest.raises(DatabaseError, match=r"no PostgreSQL server is installed.*apt install postgresql"):
        LocalServer(empty)
    imitate(empty, "13.4")
    with pytest.raises(DatabaseError, match=r"14 or later, but found version 13.*brew install"):
        LocalServer(empty)


def test_path_picks_the_version_unless_the_data_needs_another(empty, template, monkeypatch):
    real = binaries.find()
    imitate(empty, "99beta1")
    monkeypatch.setenv("PATH", os.pathsep.join([str(empty), str(real.folder)]))
    assert binaries.find() == (empty.resolve(), 99)
    assert binaries.find(Folder(template).data) == real


def imitate(folder, version):
    for name in ("initdb", "postgres"):
        (folder / name).write_text(f"#!/bin/sh\necho '{name} (PostgreSQL) {version}'\n")
        (folder / name).chmod(0o755)


def test_the_manuals_example_finds_its_message_again(empty, monkeypatch, capsys):
    monkeypatch.chdir(empty)
    exec(blocks("connecting.rst")[0], {})
    assert capsys.readouterr().out == "{'to': 'world'}\n"
    assert Folder(".wsqueue").server_pid() is None
