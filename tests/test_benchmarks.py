"""The benchmarks' arithmetic is right, and a run that loses a message has no result."""

import json

import pytest

from benchmarks import queues, record, report
from benchmarks.feed import SMALL, message, number_of
from benchmarks.harness import Benchmark
from benchmarks.rows import MILLISECONDS, Row, percentile


def samples(**rounds):
    return {label: [{"rate": value} for value in values] for label, values in rounds.items()}


def test_the_ratio_is_of_medians_and_to_the_best_rival():
    row = Row("work", against=("slow", "fast"), beside=("bare",))
    result = row.judge(samples(wsqueue=[90, 300, 100], slow=[10, 10, 900], fast=[40, 50, 60], bare=[999]))
    assert result.ours == ("wsqueue", 100, 1.05, 3)
    assert [other.label for other in result.others] == ["fast", "slow", "bare"]
    assert result.ratio == 2


def test_of_times_the_shortest_is_the_best():
    row = Row("work", against=("slow", "fast"), unit=MILLISECONDS)
    assert row.judge(samples(wsqueue=[2], slow=[10], fast=[8])).ratio == 4


@pytest.mark.parametrize(
    ("targets", "ours", "verdict"),
    [
        ({"against": ("peer",), "floor": 1.5, "goal": 3}, 149, "below floor"),
        ({"against": ("peer",), "floor": 1.5, "goal": 3}, 150, "floor met"),
        ({"against": ("peer",), "floor": 1.5, "goal": 3}, 300, "goal met"),
        ({"against": ("peer",), "floor": 2, "unit": MILLISECONDS}, 50, "floor met"),
        ({"against": ("peer",)}, 99, "behind"),
        ({"against": ("peer",)}, 101, ""),
        ({"unit": MILLISECONDS, "floor": 5, "goal": 1.5}, 6, "below floor"),
        ({"unit": MILLISECONDS, "floor": 5, "goal": 1.5}, 2, "floor met"),
        ({"unit": MILLISECONDS, "floor": 5, "goal": 1.5}, 1, "goal met"),
    ],
)
def test_the_verdict_follows_the_floor_and_the_goal(targets, ours, verdict):
    assert Row("work", **targets).judge(samples(wsqueue=[ours], peer=[100])).verdict == verdict


def test_one_row_runs_only_its_own_trials_and_alone_only_ours():
    rows = [Row("Few keys", "few", ("plain",), ("bare",), floor=0.5), Row("Many keys", "many", floor=7)]
    benchmark = Benchmark("x", dict.fromkeys(["plain", "few", "many", "bare"]), rows)
    assert list(benchmark.narrowed("few").trials) == ["plain", "few", "bare"]
    alone = benchmark.narrowed(alone=True)
    assert list(alone.trials) == ["few", "many"]
    assert [row.judge(samples(few=[0.1], many=[6])).verdict for row in alone.rows] == ["", "below floor"]


@pytest.mark.parametrize("size", [SMALL, 2**14])
def test_messages_vary_and_have_their_size_and_number(size):
    numbers = [*range(500), *range(9_999_500, 10_000_000)]
    texts = [message(number, size) for number in numbers]
    trades = list(map(json.loads, texts))
    assert set(map(len, texts)) == {size} and texts[7] == message(7, size)
    assert list(map(number_of, trades)) == [number_of(text.encode()) for text in texts] == numbers
    assert all(len({trade[field] for trade in trades}) > 950 for field in ("price", "size", "note"))
    assert list(queues.payloads(500, size)) == trades[:500]


def test_percentiles():
    assert percentile(range(101), 99) == 99


def test_saving_keeps_the_other_rows_and_says_where_each_was_measured(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    benchmarks = [
        Benchmark(name, {"wsqueue": None}, [Row(f"{name} work", floor=2)]) for name in ("old", "new", "never")
    ]
    record.save(benchmarks, {"old": samples(wsqueue=[1]), "new": samples(wsqueue=[2])}, "Here.", tmp_path)
    results = record.save(benchmarks, {"new": samples(wsqueue=[3])}, "There.", tmp_path)
    assert [(result.row.title, result.ours.median) for result in results] == [("old work", 1), ("new work", 3)]
    table = (tmp_path / "benchmarks/results.rst").read_text(encoding="utf-8")
    assert "``old``: Here." in table and "``new``: There." in table


def test_the_manual_s_table_shows_losses_in_bold_and_no_targets():
    row = Row("work", against=("peer",), floor=2, goal=4)
    table = report.rst([row.judge(samples(wsqueue=[ours], peer=[10])) for ours in (5, 15)])
    assert "- **0.50x**" in table and "- 1.50x" in table and "floor" not in table.lower()


def test_trials_take_turns_in_fresh_processes_and_databases(spawn):
    child = spawn("""
        import os, time
        from benchmarks.harness import Benchmark, Trial, connected, measure
        from tests.support.cluster import Cluster

        def run(trial):
            with connected(trial.dsn) as sql:
                sql("CREATE TABLE only_once ()")
            return time.monotonic(), os.getpid(), trial.count

        with Cluster() as cluster:
            samples = measure(Benchmark("x", {"a": Trial(run, 100), "b": Trial(run, 50)}, []), cluster, 0.1, 2)
        runs = sorted(samples["a"] + samples["b"])
        print(len({pid for _, pid, _ in runs}), [count for _, _, count in runs])
    """)
    assert child.line() == "4 [10, 5, 5, 10]"


def test_a_run_that_loses_a_message_has_no_result(spawn):
    child = spawn("""
        from benchmarks import consume, harness, publish, queues
        from tests.support.cluster import Cluster

        def attempt(trial):
            try:
                [figures] = harness.measure(harness.Benchmark("x", {"a": trial}, [], rounds=1), cluster)["a"]
                print(figures["rate"] > 0)
            except harness.Failed as error:
                print(str(error).splitlines()[-1].partition("Failed: ")[2])

        trials, intact = [publish.bulk("wsqueue", 50), consume.backlog("wsqueue", 50)], queues.payloads
        with Cluster() as cluster:
            for trial in trials:
                attempt(trial)
            # One message twice and another never, which mere counting would miss.
            queues.payloads = lambda *args: ({**each, "seq": min(each["seq"], 48)} for each in intact(*args))
            harness.PATIENCE = 1
            for trial in trials:
                attempt(trial)
    """)
    *lines, consumed = child.finish(100)
    assert lines == ["True", "True", "49 of 50 messages were stored, among 50 in all"]
    assert consumed.endswith("of 50 messages never arrived")  # on a loaded machine, the second may pass before any does


def test_a_consumer_that_acknowledges_nothing_has_no_result(spawn):
    child = spawn("""
        from benchmarks import consume, harness, queues
        from tests.support.cluster import Cluster

        queues.load("wsqueue").consume = lambda dsn, handle: [handle({"seq": seq}) for seq in range(5)]
        until = consume.until

        def impatiently(*args):
            harness.PATIENCE = 0
            return until(*args)

        consume.until = impatiently
        with Cluster() as cluster:
            try:
                harness.measure(harness.Benchmark("x", {"a": consume.backlog("wsqueue", 5)}, [], rounds=1), cluster)
            except harness.Failed as error:
                print(str(error).splitlines()[-1])
    """)
    assert child.line().endswith("waited 0 s for the acknowledgements")
