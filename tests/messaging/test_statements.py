"""Reading from a statement's text what it does to the transaction and the session."""

from contextlib import closing

import psycopg2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsqueue.messaging.transactions.statements import examine
from wsqueue.postgres.connections import literal

ENDING = ["COMMIT", " end work", "Abort", "rollback and chain", "/* a /* b */ ; */commit", "-- '\nROLLBACK/**/WORK"]
HARMLESS = [
    "",
    "SELECT ';commit'",
    "SELECT 'it''s; end'",
    r"SELECT E'\'; commit', '\'",
    r"SELECT e'\\', name'\'",
    'SELECT 1 AS "; rollback"',
    "SELECT $$; commit$$, $a$ $A$; end $$ $a$",
    "SELECT 1 AS a$b$, 4 / 2 - 1",
    "SELECT 1 -- ; commit\n",
    "SELECT /* ' ; commit /* */ ; end */ CASE WHEN true THEN 1 END",
    "SAVEPOINT s; ROLLBACK /* */ TRANSACTION TO s",
    "DO $x$ BEGIN PERFORM 1; END $x$",
    "CREATE OR REPLACE FUNCTION pg_temp.f() RETURNS int LANGUAGE sql BEGIN ATOMIC SELECT 1; SELECT 2; END",
    "PREPARE transaction AS SELECT 1; DEALLOCATE transaction",
]


@given(st.lists(st.sampled_from(ENDING + HARMLESS * 2), min_size=1, max_size=4))
def test_it_agrees_with_postgresql_on_what_ends_a_transaction(dsn, parts):
    sql = ";".join(parts)
    with closing(psycopg2.connect(dsn)) as conn, conn.cursor() as cursor:
        cursor.execute("SELECT pg_current_xact_id()::text")
        before = cursor.fetchone()
        cursor.execute(f"{sql}; SELECT pg_current_xact_id()::text")
        assert examine(sql).ends == (cursor.fetchone() != before)


@pytest.mark.parametrize("sql", ENDING + HARMLESS)
def test_each_kind_is_told_apart_also_behind_a_long_statement(sql):
    assert examine(f"INSERT INTO t VALUES ('{'x;' * 2000}'); {sql}").ends == (sql in ENDING)


@given(st.text("'\"$\\;-/*eE\n a"))
def test_any_text_can_be_examined(text):
    assert not examine(text).ends


@pytest.mark.parametrize(
    ("sql", "settings", "local"),
    [
        ('set session "App".tenant to 1; SET LOCAL ROLE x', ("app.tenant",), ("role",)),
        ("SET TIME ZONE 'UTC'; RESET work_mem; SET TRANSACTION READ ONLY", ("timezone", "work_mem"), ()),
        ("SELECT set_config('a.b', lower('X'), true), set_config(%s, %s, false)", ("?",), ("a.b",)),
        ("UPDATE t SET role = 1", (), ()),
    ],
)
def test_the_settings_that_a_statement_changes(sql, settings, local):
    assert (examine(sql).settings, examine(sql).local_settings) == (settings, local)


@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])))
def test_a_literal_comes_back_equal(server, text):
    assert server.sql(f"SELECT {literal(text)}, %s", [1]) == [(text, 1)]
