"""The package keeps its shape: no asyncio, imports that go one way, and no work at import."""

import ast
import graphlib
from collections import Counter

from tests.support.feeds import feed, sending
from tests.support.processes import ROOT

# Each part may import those of later rows. The files directly in the package come last, with core.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"integrations", "testing"},
    {"monitoring"},
    {"ingest"},
    {"websocket", "messaging", "limiter"},
    {"postgres"},
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "wsqueue").rglob("*.py")
}


def imports(module):
    """All that the module imports, inside functions too."""
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                yield inner if (inner := f"{node.module}.{alias.name}") in FILES else node.module


GRAPH = {module: set(imports(module)) for module in FILES}


def part(module):
    return [*module.split("."), "__init__"][1]


def layer(module):
    return next((n for n, parts in enumerate(LAYERS) if part(module) in parts), len(LAYERS))


def parts_that_import(*packages):
    return {part(module) for module, names in GRAPH.items() for name in names if name.split(".")[0] in packages}


def test_nothing_imports_asyncio():
    assert parts_that_import("threading")
    assert not parts_that_import("asyncio")


def test_imports_go_one_way():
    wrong = [
        f"{module} imports {name}"
        for module, names in GRAPH.items()
        for name in names & FILES.keys()
        if part(name) != part(module) and layer(name) <= layer(module) and layer(name) < len(LAYERS)
    ]
    assert not wrong
    shared = {module for module in FILES if layer(module) == len(LAYERS)}
    assert all(FILES[module].parent.name in ("wsqueue", "core") for module in shared), (
        "a new package needs its place in LAYERS"
    )


def test_the_shared_files_do_not_import_each_other_in_a_circle():
    shared = {module: names & FILES.keys() for module, names in GRAPH.items() if layer(module) == len(LAYERS)}
    assert "wsqueue.core.service" in list(graphlib.TopologicalSorter(shared).static_order())


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in FILES.values()]
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    # The manual gives Flask's extension and Django's this one name.
    assert {name: count for name, count in names.items() if count > 1} == {"WSQueue": 2}


def test_only_the_command_line_imports_click_and_rich():
    assert parts_that_import("click", "rich") == {"cli"}


def test_importing_starts_nothing_and_loads_no_optional_package(spawn):
    child = spawn("""
        import signal, sys, threading
        def state():
            return threading.enumerate(), [signal.getsignal(number) for number in signal.valid_signals()]
        before, acts = state(), set()
        sys.addaudithook(lambda event, arguments: acts.add(event))
        import wsqueue, wsqueue.testing
        print(state() == before, acts & {"socket.connect", "socket.bind", "subprocess.Popen", "os.fork"})
        print(*{name.split(".")[0] for name in sys.modules})
    """)
    assert child.line() == "True set()"
    assert not set(child.line().split()) & {
        "click",
        "rich",
        "sqlalchemy",
        "django",
        "flask",
        "psycopg",
        "pytest",
        "pydantic",
    }


def test_a_program_with_only_a_source_and_a_limiter_loads_no_database_driver(spawn):
    with feed(sending("hi")) as url:
        code = """
            import sys, wsqueue.integrations.requests
            from wsqueue import CallQueue, Limit, Processor, RateLimiter, RatePool, WebSocketSource
            limiter = RateLimiter({"p": RatePool(Limit(1))}, {"q": CallQueue("p")})
            with WebSocketSource(sys.argv[1]) as source:
                print(limiter.run(source.get, "q"), "psycopg2" in sys.modules, set(wsqueue.__all__) <= {*dir(wsqueue)})
            from wsqueue import *
            print("psycopg2" in sys.modules, hasattr(wsqueue, "Missing"))
        """
        assert spawn(code, url).finish() == ["hi False True", "True False"]


def test_a_part_or_a_command_loads_only_what_it_needs(spawn):
    child = spawn("""
        import sys, wsqueue
        def show():
            print(*(p for p in ("ingest", "limiter", "messaging", "websocket") if f"wsqueue.{p}" in sys.modules))
        show()
        wsqueue.Broker, show()
        from wsqueue.cli import main
        main.get_command(None, "status"), show()
        print(wsqueue.websocket.Processor is wsqueue.Processor)
    """)
    assert child.finish() == ["", "messaging", "limiter messaging", "True"]
