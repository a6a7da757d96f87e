"""The lifecycle that every service has."""

import queue
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import wsqueue
from tests.support import eventually
from tests.support.services import Toy, idle
from wsqueue.core import service


def fail(run):
    raise LookupError("fatal")


def test_nothing_runs_before_start_or_after_stop_and_it_can_start_again():
    toy, before = Toy(), set(threading.enumerate())
    assert toy.stop() and toy.wait() and not toy.running
    for runs in (1, 2):
        assert toy.start().start() is toy
        assert toy.running and toy.stats() == {"runs": runs}
        assert [(t.name, t.daemon) for t in set(threading.enumerate()) - before] == [("wsqueue-toy-main", True)]
        assert not toy.wait(0)
        assert toy.stop() and toy.stop() and toy.wait(0)
        assert set(threading.enumerate()) <= before


def test_a_late_stop_says_what_is_left_and_that_run_cannot_disturb_the_next(caplog):
    release = threading.Event()
    toy = Toy(lambda run: release.wait() and fail(run)).start()
    assert toy.stop(0.01) is False
    assert "toy did not stop in time: 3 toys are left" in caplog.text
    toy.work = idle
    with toy:
        release.set()
        assert toy.runs[0].ended.wait(10)
        assert toy.running


def test_the_first_error_of_any_thread_stops_the_others_and_is_raised():
    def work(run):
        run.spawn("helper", lambda: fail(run))
        run.stopping.wait()
        raise OSError("a consequence")

    with pytest.raises(LookupError):
        Toy(work).start().wait(10)


def test_with_raises_only_an_error_that_nobody_saw_and_hides_no_other():
    with pytest.raises(LookupError), Toy(fail):
        pass
    with Toy(fail) as toy, pytest.raises(LookupError):
        toy.wait(10)
    with pytest.raises(ZeroDivisionError), Toy(fail):
        _ = 1 / 0


def test_a_service_can_stop_itself():
    results = queue.SimpleQueue()
    toy = Toy(lambda run: results.put(toy.stop(None)))
    assert toy.start().wait(10)
    assert results.get_nowait() is False


@pytest.mark.parametrize("thread_starts", [False, True])
def test_a_start_that_is_cut_short_leaves_the_service_stopped(monkeypatch, thread_starts):
    def interrupted(name, target, start_thread=service.start_thread):
        if thread_starts:
            start_thread(name, target)
        raise KeyboardInterrupt

    toy = Toy()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(service, "start_thread", interrupted)
        toy.start()
    assert not toy.running and toy.stop(0)
    with toy:
        assert toy.running


def test_threads_that_start_and_stop_at_random_leave_no_run_behind(soak):
    def work(run):
        for _ in range(2):
            run.spawn("helper", run.stopping.wait)

    def meddle(seed):
        choices = random.Random(seed)
        for _ in range(20_000 if soak else 200):
            choices.choice([toy.start, toy.stop, lambda: toy.stop(0), lambda: toy.wait(0)])()

    toy = Toy(work)
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(meddle, range(6)))
    assert toy.stop()
    assert len(toy.runs) > 20
    assert all(run.ended.wait(10) and run.error is None for run in toy.runs)


def test_run_stops_all_at_the_first_error_and_raises_that_one():
    def fail_when_stopped(run):
        run.stopping.wait()
        raise OSError("a consequence")

    bystander, handlers = Toy(fail_when_stopped), [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(LookupError):
        wsqueue.run(bystander, Toy(fail))
    assert bystander.runs[0].ended.is_set()
    assert [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)] == handlers


def test_run_stops_the_others_when_one_refuses_to_start():
    first, second = Toy(), Toy()
    second._new_run = lambda: fail(None)
    with pytest.raises(LookupError):
        wsqueue.run(first, second)
    assert first.runs[0].ended.is_set()


def test_run_returns_when_all_have_ended_also_outside_the_main_thread():
    quick, slow = Toy(lambda run: None), Toy()
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(wsqueue.run, quick, slow)
        eventually(lambda: slow.running and not quick.running)
        assert not running.done()
        slow.stop()
        assert running.result(10) is None


@pytest.mark.parametrize("arguments", [(), ([Toy()],)])
def test_run_refuses_what_is_no_service(arguments):
    with pytest.raises(TypeError, match="service"):
        wsqueue.run(*arguments)


PROGRAM = """
    import os, signal, sys, time, wsqueue
    from tests.support.services import Toy
    signal.signal(signal.SIGINT, signal.default_int_handler)
    wsqueue.core.service.EXIT_TIMEOUT = 0.3
    def work(run):
        print("working")
        run.stopping.wait()
        print("finishing")
    def stuck(run):
        work(run)
        time.sleep(1000)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_makes_run_finish_the_work_and_return(spawn, number):
    child = spawn(PROGRAM + "    wsqueue.run(Toy(work)); print('returned')")
    assert child.line() == "working"
    child.send_signal(number)
    assert child.finish() == ["finishing", "returned"]


def test_a_second_ctrl_c_cuts_the_stop_short(spawn):
    child = spawn(PROGRAM + "    wsqueue.run(Toy(stuck))")
    for expected in ("working", "finishing"):
        assert child.line() == expected
        child.send_signal(signal.SIGINT)
    assert child.finish(20, status=-signal.SIGINT) == []


def test_ctrl_c_gets_through_wait(spawn):
    child = spawn(PROGRAM + "    toy = Toy().start(); print('waiting'); toy.wait()")
    assert child.line() == "waiting"
    child.send_signal(signal.SIGINT)
    assert child.finish(status=-signal.SIGINT) == []


@pytest.mark.parametrize("work", ["work", "stuck"])
def test_exit_stops_what_still_runs_but_does_not_wait_for_ever(spawn, work):
    assert spawn(PROGRAM + f"    Toy({work}).start()").finish() == ["working", "finishing"]


def test_a_forked_child_neither_runs_nor_stops_its_parents_services(spawn):
    child = spawn("""
        import os, sys
        from tests.support.services import Toy
        parent = os.getpid()
        def wake():
            print("stopped by the", "parent" if os.getpid() == parent else "child")
        kept = Toy(wake=wake).start()
        Toy(wake=wake).start()  # nobody keeps this one
        if os.fork() == 0:
            print(kept.running, kept.stop())
            sys.exit()
        os.wait()
        print(kept.running)
    """)
    assert child.finish() == ["False True", "True", "stopped by the parent", "stopped by the parent"]
