import gc
import weakref

import pytest

from wsqueue.core import fork

# The C library's own fork() runs none of Python's hooks, as with uWSGI.
FORKS = ["os.fork", "ctypes.PyDLL(None).fork"]


@pytest.mark.parametrize("fork", FORKS)
def test_what_a_child_inherits_is_reset_once_before_any_of_its_threads_goes_on(spawn, fork):
    child = spawn(f"""
        import ctypes, logging, os, time
        from concurrent.futures import ThreadPoolExecutor
        from wsqueue.core import fork

        class Thing:
            resets = 0
            def __init__(self):
                fork.register(self._after_fork)
            def _after_fork(self):
                time.sleep(0.05)
                self.resets += 1
                raise RuntimeError("this must not keep the others from being reset")

        def use(_):
            fork.notice()
            return [thing.resets for thing in inherited]

        logging.disable()
        inherited = [Thing(), Thing()]
        if {fork}() == 0:
            with ThreadPoolExecutor(3) as threads:
                print(list(threads.map(use, range(3))))
            os._exit(0)
        os.wait()
        if {fork}() == 0:
            own = Thing()
            print(use(None), own.resets)
            os._exit(0)
        os.wait()
        print(use(None))
    """)
    assert child.finish() == ["[[1, 1], [1, 1], [1, 1]]", "[1, 1] 0", "[0, 0]"]


def test_a_disowned_socket_is_neither_closed_for_the_parent_nor_kept_open_by_the_child(spawn):
    child = spawn("""
        import os, socket
        from wsqueue.core import fork
        ours, theirs = socket.socketpair()
        pid = os.fork()
        if pid == 0:
            fork.disown(ours.fileno())
            os.write(ours.fileno(), b"child")
            print(theirs.makefile().read())
            os._exit(0)
        ours.sendall(b"parent")
        ours.close()
        os.waitpid(pid, 0)
    """)
    assert child.finish() == ["parent"]


def test_registering_keeps_nothing_alive():
    class Thing:
        def reset(self):
            pass

    thing = Thing()
    fork.register(thing.reset)
    reference = weakref.ref(thing)
    del thing
    gc.collect()
    assert reference() is None
