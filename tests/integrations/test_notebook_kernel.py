"""In a real Jupyter kernel: progress, interrupts, cells that are run again, live rates and the example notebook."""

import ast
import itertools
import re
import threading

import nbclient
import nbformat
import pytest
from jupyter_client.manager import KernelManager

from tests.support import eventually
from tests.support.docs import EXAMPLES, blocks
from tests.support.processes import ROOT
from wsqueue.core.deadline import Deadline
from wsqueue.testing import Disconnected, Feed


class Kernel:
    """A front end, as far as the tests need one."""

    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", ip=str(folder / "kernel"))
        self.manager.start_kernel(cwd=folder)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.messages = []

    def begin(self, code, cell=None):
        content = {"code": code, "silent": False, "stop_on_error": False}
        request = self.client.session.msg("execute_request", content, metadata={"cellId": cell} if cell else {})
        self.client.shell_channel.send(request)
        self.messages = []
        return request["msg_id"]

    def until(self, wanted):
        deadline = Deadline(30)
        while True:
            assert not deadline.passed, "the kernel keeps saying other things"
            self.messages.append(message := self.client.get_iopub_msg(timeout=deadline.left()))
            if found := wanted(message):
                return found

    def html(self, pattern):
        """Wait for an output that matches."""
        return self.until(lambda m: re.search(pattern, m["content"].get("data", {}).get("text/html", "\0")))

    def finish(self, request):
        self.until(
            lambda m: m["parent_header"].get("msg_id") == request and m["content"].get("execution_state") == "idle"
        )

    def outputs(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    def run(self, code, cell=None):
        self.finish(self.begin(code, cell))
        assert not self.outputs("error"), "\n".join(self.outputs("error")[0]["traceback"])

    def value(self, expression):
        self.run(expression)
        return ast.literal_eval(self.outputs("execute_result")[0]["data"]["text/plain"])

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel()


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.mktemp("jupyter")
        patch.setenv("IPYTHONDIR", str(home))
        patch.setenv("PYTHONPATH", str(ROOT))
        yield home


@pytest.fixture(scope="module")
def shared_kernel(environment):
    kernel = Kernel(environment)
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run("%reset -f\nfrom wsqueue import *\nfrom wsqueue.integrations import notebook")
    yield shared_kernel
    shared_kernel.run("assert notebook.stop_all()")


class CountingFeed(Feed):
    """Knows which of its connections are open, and sends on them when it is told to."""

    def __init__(self):
        super().__init__(self._hold)
        self.open = {}

    def _hold(self, connection):
        self.open[connection.number] = connection
        try:
            connection.recv(None)
        except Disconnected:
            del self.open[connection.number]

    def only(self, *numbers):
        eventually(lambda: sorted(self.open.copy()) == list(numbers))
        return self.open[numbers[-1]]


@pytest.fixture
def feed():
    with CountingFeed() as feed:
        yield feed


def test_take_shows_progress_and_an_interrupt_loses_nothing(kernel, feed):
    kernel.run(f"source = WebSocketSource({feed.url!r}, buffer_size=10).start()")
    request = kernel.begin("source.take(1000)")
    feed.only(1).send(*range(400))
    kernel.html('<progress value="400" max="1000"></progress> 400 of 1,000')
    kernel.manager.interrupt_kernel()
    kernel.finish(request)
    assert [error["ename"] for error in kernel.outputs("error")] == ["KeyboardInterrupt"]
    assert len(kernel.outputs("display_data")) == 1

    feed.only(1).send(*range(400, 1000))
    assert kernel.value("source.take(1000) == [str(n) for n in range(1000)]")


def test_a_take_that_does_not_wait_shows_nothing_and_a_loop_of_takes_one_bar(kernel, feed):
    kernel.run(f"source = WebSocketSource({feed.url!r}).start()")
    feed.only(1).send("a", "b")
    eventually(lambda: kernel.value("source.stats()['buffered']") == 2)
    kernel.run("source.take(2)")
    assert not kernel.outputs("display_data")

    request = kernel.begin("for n in (1, 2): source.take(n)")
    kernel.html("0 of 1 ")
    feed.only(1).send("c")
    kernel.html("0 of 2 ")
    feed.only(1).send("d", "e")
    kernel.html("^$")
    assert len(kernel.outputs("display_data")) == 1
    assert {message["parent_header"]["msg_id"] for message in kernel.messages} == {request}


@pytest.mark.parametrize("cell", ["with-an-id", None])
def test_running_a_cell_again_replaces_its_sources(kernel, feed, cell):
    code = f"a, b = (WebSocketSource({feed.url!r}).start() for _ in range(2))\na"
    for first in (1, 3, 5):
        kernel.run(code, cell)
        feed.only(first, first + 1)


def test_an_edited_cell_replaces_its_source_and_no_other_cells(kernel, feed):
    start = f"WebSocketSource({feed.url!r}).start()"
    kernel.run(f"source = {start}", "one")
    feed.only(1)
    kernel.run(f"source = {start}", "two")
    feed.only(1, 2).send("kept")
    kernel.run("old = source")
    eventually(lambda: kernel.value("old.stats()['buffered']"))
    kernel.run(f"renamed = {start}", "two")
    feed.only(1, 3)
    assert kernel.value("list(old)") == ["kept"]
    kernel.run("notebook.stop_all()")
    eventually(lambda: not feed.open)


def test_starting_the_same_source_again_keeps_its_connection(kernel, feed):
    kernel.run(f"kept = WebSocketSource({feed.url!r}).start()", "again")
    feed.only(1)
    for number in (2, 3):
        kernel.run(f"kept.start(); WebSocketSource({feed.url!r}).start()", "again")
        feed.only(1, number)


def test_outside_a_kernel_nothing_is_replaced(spawn, feed):
    child = spawn(
        """
        import sys
        from IPython import InteractiveShell
        for _ in range(2):
            InteractiveShell.instance().run_cell(f"import wsqueue; wsqueue.WebSocketSource({sys.argv[1]!r}).start()")
        input()
        """,
        feed.url,
    )
    feed.only(1, 2)
    child.tell()
    child.finish()


def test_running_a_whole_pipeline_again_replaces_its_handler_and_its_settings(kernel, feed):
    code = f"""
broker = Broker.local("queue")
handled = []
ingest = Ingest(broker, WebSocketSource({feed.url!r}), "q", name="feed").start()
consumer = Consumer(broker, "q", lambda message, mine=handled: mine.append(message.payload), ordered=ORDERED).start()
broker
"""
    for number in (1, 2, 3):
        kernel.run(code.replace("ORDERED", str(number == 2)), "pipeline")
        feed.only(number).send(number)
        assert eventually(lambda: kernel.value("handled")) == [number]
        assert kernel.value("broker.stats('q')['consumers']") == 1


def test_a_cells_earlier_brokers_close_their_connections_and_stay_usable(kernel, server, schema):
    connections = "SELECT 1 FROM pg_stat_activity WHERE application_name = %s"
    kernel.run("brokers = []")
    for _ in range(3):
        dsn = f"{server.dsn}?application_name={schema}"
        kernel.run(f"brokers.append(Broker({dsn!r}, schema={schema!r})); brokers[-1].publish('t', 1)", "broker")
    eventually(lambda: len(server.sql(connections, [schema])) == 1, 5)
    assert kernel.value("brokers[0].stats()['ready']") == 3


def test_watch_shows_live_rates_in_one_output_and_consumes_nothing(kernel, feed):
    kernel.run(f"source = WebSocketSource({feed.url!r}, name='<b>$x$').start()")
    kernel.run("first = notebook.watch(source, interval=0.05)\nfirst", "watch")
    [shown] = kernel.outputs("display_data")
    assert not kernel.outputs("execute_result")
    assert "&lt;b&gt;" in shown["data"]["text/html"]

    feed.only(1).send(*range(1500))
    kernel.html(r"<td>[1-9][\d,]*\.\d</td><td><svg .*</svg></td><td>1,500</td><td>1,500</td>")
    assert kernel.outputs("update_display_data")[-1]["transient"] == shown["transient"]

    kernel.run("second = notebook.watch(source)", "watch")
    assert kernel.value("first.running, second.running, len(source.take(1500))") == (False, True, 1500)


def numbers_until_cut(connection):
    for number in itertools.count():
        connection.send({"price": number})
        connection.sleep(0.001)


def test_the_manuals_snippets_run(kernel):
    with Feed(numbers_until_cut) as feed:
        for number, code in enumerate(blocks("jupyter.rst")):
            kernel.run(code.replace("wss://example.com/trades", feed.url), f"manual-{number}")
        kernel.html("<svg")
        assert kernel.value("trades") == [{"price": number} for number in range(100)]


def test_the_example_notebook_runs_and_leaves_no_server(environment, tmp_path):
    notebook = nbformat.read(EXAMPLES / "trades.ipynb", as_version=4)
    nbformat.validate(notebook)
    notebook.cells.append(nbformat.v4.new_code_cell("print(len(handled), handled['seq'].is_unique, len(sample))"))
    client = nbclient.NotebookClient(notebook, timeout=60, resources={"metadata": {"path": str(tmp_path)}})
    # On a thread, because the client takes over the signals of a main thread.
    runner = threading.Thread(target=client.execute)
    runner.start()
    runner.join()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert outputs[-1]["text"] == "2000 True 200\n"
    assert not [output for output in outputs if output.get("name") == "stderr" and "font cache" not in output["text"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert any("<svg" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert list(tmp_path.rglob("PG_VERSION"))
    assert not list(tmp_path.rglob("postmaster.pid"))
