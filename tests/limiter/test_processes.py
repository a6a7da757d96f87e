"""Real processes: several on one database, killed ones, forked ones, and Ctrl-C."""

import json
import signal
import textwrap

import pytest

from tests.limiter.test_limiter import HOUR, admitted
from tests.support import eventually
from wsqueue import Limit, RatePool

PRELUDE = """
import ctypes, json, os, sys, threading, time
from wsqueue import *
broker = Broker(sys.argv[1], schema=sys.argv[2]) if sys.argv[1] else None
def make(pool):
    return RateLimiter({"api": pool}, {"web": CallQueue("api"), "bulk": CallQueue("api", order=2)}, broker=broker)
def waiting(limiter, count):
    while limiter.stats()["waiting"] != count:
        time.sleep(0.005)
def in_thread(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread
"""


@pytest.fixture
def start(spawn, dsn, schema):
    return lambda code, shared=True: spawn(PRELUDE + textwrap.dedent(code), dsn if shared else "", schema)


both_modes = pytest.mark.parametrize("shared", [False, True], ids=["local", "shared"])


def test_four_processes_keep_one_limit_together(start, broker):
    # The table forgets grants, and moves those that started late. This keeps each as it was given.
    broker.database.query("""
        CREATE TABLE wsqueue.given (LIKE wsqueue.limiter_grant);
        CREATE FUNCTION wsqueue.note() RETURNS trigger LANGUAGE plpgsql AS $$
        DECLARE callers text;
        BEGIN
            GET DIAGNOSTICS callers = PG_CONTEXT;
            INSERT INTO wsqueue.given SELECT NEW.* WHERE callers ~ 'limiter_admit';
            RETURN NEW;
        END $$;
        CREATE TRIGGER note BEFORE INSERT ON wsqueue.limiter_grant FOR EACH ROW EXECUTE FUNCTION wsqueue.note()
    """)
    code = """
        limiter = make(RatePool(Limit(20, per=0.2)))
        times = []
        def work():
            for _ in range(10):
                limiter.run(lambda: times.append(time.time()), "web")
        input("ready\\n")
        for thread in [in_thread(work) for _ in range(4)]:
            thread.join()
        print(json.dumps(times))
    """
    children = [start(code) for _ in range(4)]
    assert [child.line() for child in children] == ["ready"] * 4
    for child in children:
        child.tell()
    calls = sorted(at for child in children for at in json.loads(child.line()))
    rows = broker.database.query(
        "SELECT at, cost FROM wsqueue.given WHERE log = wsqueue.limiter_log('api', '') ORDER BY at"
    )
    grants = [at for at, cost in rows for _ in range(cost)]
    assert len(calls) == len(grants) == 160
    assert all(later - earlier >= 200_000 for earlier, later in zip(grants, grants[20:], strict=False))
    lead = 0.004  # by which grants are dated ahead
    assert all(call >= grant / 1e6 - lead for call, grant in zip(calls, grants, strict=True))


def test_urgent_calls_in_one_process_pass_bulk_calls_in_another(start, make, broker, slow_database):
    control = make(RatePool(Limit(5, per=HOUR)), broker=broker)
    control.pause("api", HOUR)
    code = """
        limiter = make(RatePool(Limit(5, per=3600)))
        for _ in range({count}):
            in_thread(lambda: limiter.run(int, "{queue}"))
        waiting(limiter, {count})
        input("waiting\\n")
        waiting(limiter, {left})
        print(limiter.stats()["granted"])
        input()
    """
    children = []
    for queue, count, left in (("bulk", 100, 99), ("web", 4, 0)):
        children.append(start(code.format(queue=queue, count=count, left=left)))
        assert children[-1].line() == "waiting"
    control.resume("api")
    for child in children:
        child.tell()
    assert [child.line() for child in children] == ["1", "4"]


def test_a_process_killed_while_it_waits_blocks_nobody_for_long(start, make, broker, slow_database):
    limiter = make(RatePool(Limit(5, per=HOUR)), broker=broker, q={"order": 2})
    limiter.run(int, "q")
    child = start("""
        limiter = make(RatePool(Limit(5, per=3600)))
        in_thread(lambda: limiter.run(int, "web", cost=5))
        waiting(limiter, 1)
        input("waiting\\n")
    """)
    assert child.line() == "waiting"
    assert admitted(limiter) == 0
    child.kill()
    assert limiter.run(lambda: "served", "q", cost=4, timeout=10) == "served"


def test_a_slot_is_kept_while_its_process_lives_and_comes_back_when_it_is_killed(start, make, broker, slow_database):
    limiter = make(RatePool(max_concurrency=1), broker=broker)
    child = start("""make(RatePool(max_concurrency=1)).run(lambda: input("holding\\n"), "web")""")
    assert child.line() == "holding"
    beat = "SELECT beat FROM wsqueue.limiter_demand WHERE running = 1"
    first = broker.database.query(beat)
    eventually(lambda: broker.database.query(beat) > first)
    assert admitted(limiter) == 0
    child.kill()
    assert limiter.run(lambda: "served", "q", timeout=12) == "served"  # sooner than a frozen one's lease


def test_short_jobs_that_do_not_wait_free_the_slot_of_one_that_was_killed(start, broker):
    job = """
        from wsqueue.limiter.postgres import backend
        backend.ANSWER_TIME *= 20  # as slow_database does
        try:
            make(RatePool(max_concurrency=1)).run(lambda: input("running\\n"), "web", timeout=0)
        except RateLimitTimeout:
            print("refused")
    """
    broker.migrate()
    killed = start(job)
    assert killed.line() == "running"
    killed.kill()
    killed.wait()
    broker.database.query("UPDATE wsqueue.limiter_demand SET beat = beat - interval '1 min'")
    assert start(job).finish() == ["refused"]
    assert start(job).line() == "running"


def test_a_process_that_ends_on_ctrl_c_leaves_no_place_in_line(start, broker):
    child = start("""
        from wsqueue.limiter.postgres.store import LimiterStore
        limiter = make(RatePool(Limit(1, per=3600)))
        limiter.run(int, "web")
        in_thread(lambda: (waiting(limiter, 1), print("waiting")))
        send = LimiterStore.sync
        LimiterStore.sync = lambda *arguments: time.sleep(0.1) or send(*arguments)  # a distant database
        try:
            limiter.run(int, "web")
        except KeyboardInterrupt:
            pass
    """)
    assert child.line() == "waiting"
    child.send_signal(signal.SIGINT)
    child.finish()
    assert broker.database.query("TABLE wsqueue.limiter_demand") == []


@both_modes
def test_ctrl_c_in_a_wait_charges_nothing_and_hands_the_turn_on(start, shared):
    code = """
        limiter = make(RatePool(Limit(5, per=3600)))
        limiter.run(int, "web")
        def behind():
            waiting(limiter, 1)
            in_thread(lambda: (waiting(limiter, 2), print("waiting")))
            limiter.run(int, "web", cost=4)
        second = in_thread(behind)
        try:
            limiter.run(lambda: print("ran"), "web", cost=5)
        except KeyboardInterrupt:
            second.join()
            print(limiter.stats()["granted"], limiter.stats()["waiting"])
    """
    child = start(code, shared)
    assert child.line() == "waiting"
    child.send_signal(signal.SIGINT)
    assert child.finish() == ["2 0"]


@both_modes
@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"], ids=["with hooks", "without hooks"])
def test_after_a_fork_it_works_even_if_another_thread_held_its_lock(start, shared, fork):
    code = f"""
        limiter = make(RatePool(Limit(6, per=3600), max_concurrency=2))
        with limiter.slot("web"):
            limiter.pause("api", 3600, key="paused")
            in_thread(lambda: limiter.run(int, "web", key="paused"))
            waiting(limiter, 1)
            held, free = threading.Event(), threading.Event()
            def hold():
                with limiter._backends["api"]._lock:
                    held.set()
                    free.wait()
            in_thread(hold)
            held.wait()
            sys.setswitchinterval(100)  # or a thread that is gone could leave its request for the interpreter's lock
            time.sleep(0.05)
            child = {fork}()
            free.set()
        if child == 0:
            print(limiter.run(lambda: "child", "web", cost=3), limiter.stats()["running"], limiter.stats()["waiting"])
            try:
                limiter.run(int, "web", cost=3, timeout=0)
            except RateLimitTimeout:
                print("remembers")
            limiter.close()
            os._exit(0)
        os.waitpid(child, 0)
        print(limiter.run(lambda: "parent", "web", cost=2), limiter.stats().get("unreachable", 0))
    """
    assert start(code, shared).finish() == ["child 0 0", "remembers", "parent 0"]
