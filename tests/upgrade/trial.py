"""Upgrades a large, busy database under running processes of 0.1.0, and checks that nothing is lost or reordered.

    make upgrade-trial ARGS='--messages 20000'

It takes the released code from git, so it needs a clone with its history. The old processes run on while today's code
works the queues off. It prints what each of them did, and exits with status 1 if a check fails.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack, suppress

from tests.support import eventually
from tests.support.cluster import Cluster
from tests.upgrade import released
from tests.upgrade.v0_1_0 import processes
from wsqueue import Broker, RateLimitTimeout
from wsqueue.testing import Feed

RUNNING = ["publisher", "second publisher", "SQL publisher", "consumer", "consumer without a transaction", "limiter"]

# Each query counts faults.
CHECKS = {
    "acknowledged publishes that were not handled": """
        SELECT source, n FROM acknowledged WHERE source <> 'calls' EXCEPT SELECT source, n FROM handled
    """,
    "waiting messages that were not handled": f"""
        SELECT 'key ' || mod(n, {processes.KEYS}), n / {processes.KEYS} + 1 FROM generate_series(0, %(messages)s - 1) n
        EXCEPT SELECT source, n FROM handled
    """,
    "events of the feed that were not handled": """
        SELECT generate_series(1, %(events)s) EXCEPT SELECT n FROM handled WHERE source = 'feed'
    """,
    "effects in a transaction that happened twice": """
        SELECT FROM handled WHERE source <> 'plain' GROUP BY source, n HAVING count(*) > 1
    """,
    # Outside a transaction an effect may repeat, and then with those after it. None may come too early.
    "messages that passed an earlier one of their key": """
        SELECT FROM (
            SELECT n, lag(n) OVER (PARTITION BY source ORDER BY min(position)) AS before FROM handled GROUP BY source, n
        ) firsts WHERE n < before
    """,
}


class ResumableFeed:
    """Has a new event every 5 ms until it is ended, and sends those after the cursor that the client names."""

    def __init__(self):
        self._started = time.monotonic()
        self._ended = None

    @property
    def latest(self):
        return int(((self._ended or time.monotonic()) - self._started) / 0.005)

    def end(self):
        self._ended = time.monotonic()

    def __call__(self, connection):
        sent = int(connection.query["after"])
        while True:
            for sent in range(sent + 1, self.latest + 1):  # noqa: B020
                connection.send({"n": sent})
            connection.sleep(0.005)


class Trial:
    def __init__(self, stack, messages):
        self.stack, self.messages = stack, messages
        self.code = stack.enter_context(tempfile.TemporaryDirectory())
        released.unpack(self.code)
        self.cluster = stack.enter_context(Cluster(fsync=True))
        self.broker = stack.enter_context(Broker(self.cluster.dsn))
        self.faults = {}

    def start_old(self, role, *arguments):
        child = released.run(self.code, "processes.py", role, self.cluster.dsn, *arguments)
        self.stack.callback(child.end)
        return child

    def run_old(self, role, *arguments):
        """Returns the error that ended it, if any."""
        return json.loads(self.start_old(role, *arguments).finish(600)[-1])["ended_by"]

    def count(self, query, **values):
        return self.cluster.sql(f"SELECT count(*) FROM ({query}) rows", values or None)[0][0]

    def run(self):
        self.cluster.sql(processes.TABLES)
        assert self.run_old("fill", self.messages) is None
        self.events = ResumableFeed()
        url = self.stack.enter_context(Feed(self.events)).url
        old = {role: self.start_old(role) for role in RUNNING} | {"ingest": self.start_old("ingest", url)}
        for busy in (
            "SELECT FROM acknowledged HAVING count(DISTINCT source) = 4",
            "SELECT FROM handled WHERE source = 'plain'",
            "SELECT FROM handled WHERE source <> 'plain'",
            "SELECT FROM wsqueue.ingest WHERE stored > 0",
        ):
            eventually(lambda: self.count(busy), timeout=120)  # noqa: B023
        self.upgrade()
        self.work_off(old, url)
        self.check()
        return self.faults

    def upgrade(self):
        print(f"{self.count('SELECT FROM wsqueue.message'):,} messages are waiting.")
        started = time.monotonic()
        self.broker.migrate()
        print(f"The upgrade took {time.monotonic() - started:.2f} s.")
        [(self.upgraded_at,)] = self.cluster.sql("SELECT clock_timestamp()")
        refusal = self.run_old("newcomer")
        print(f"A process of 0.1.0 that starts now: {refusal}")
        self.faults["processes of 0.1.0 that could start"] = int(refusal is None)

    def work_off(self, old, url):
        broker, started = self.broker, time.monotonic()
        with (
            processes.consumer(broker, batch_size=500),
            processes.plain_consumer(broker),
            processes.ingest(broker, url),
        ):
            # Long enough for the old processes to notice, and for their leases to lapse.
            while time.monotonic() < started + 20 or broker.stats("backlog")["ready"] > 5000:
                assert time.monotonic() < started + 1800, "the backlog is not being worked off"
                time.sleep(2)
            for role, child in old.items():
                self.stop_old(role, child)
            self.events.end()
            eventually(lambda: broker.checkpoint("feed") == self.events.latest, timeout=120)
            eventually(lambda: not broker.peek(limit=1), timeout=120)
        print(f"\nAll was handled {time.monotonic() - started:.0f} s after the upgrade.")

    def stop_old(self, role, child):
        by_itself = child.poll() is not None
        child.terminate()
        outcome = json.loads(child.finish(60)[-1])
        print(f"\nThe old {role} {'ended by itself' if by_itself else 'ran until it was stopped'}.")
        if outcome["ended_by"]:
            print(f"    raised {outcome['ended_by']}")
        for text, times in outcome["complaints"]:
            print(f"    {times} x {text}")

    def check(self):
        for source, after, gap in self.cluster.sql(
            """
            SELECT source, count(*) FILTER (WHERE at > %s), extract(epoch FROM max(gap))
            FROM (SELECT *, at - lag(at) OVER (PARTITION BY source ORDER BY at) AS gap FROM acknowledged) a GROUP BY 1
            """,
            [self.upgraded_at],
        ):
            print(f"Source {source!r}: {after} succeeded after the upgrade; the longest gap between two was {gap} s.")
        print(f"The old consumers had handled {self.count('SELECT FROM handled WHERE old'):,} messages.")
        for name, query in CHECKS.items():
            self.faults[name] = self.count(query, messages=self.messages, events=self.events.latest)

        calls = self.count("SELECT FROM acknowledged WHERE source = 'calls'")
        with processes.limiter(self.broker) as limiter, suppress(RateLimitTimeout):
            while calls <= processes.QUOTA:
                limiter.run(time.time, "calls", timeout=10)
                calls += 1
        print(f"Old and new limiters together granted {calls} calls of a quota of {processes.QUOTA}.")
        self.faults["calls over the quota"] = max(0, calls - processes.QUOTA)

        folder = self.stack.enter_context(tempfile.TemporaryDirectory())
        assert self.run_old("local", folder) is None
        with Broker.local(folder) as local:
            found = [message.payload for message in local.peek()]
        self.faults["local folders of 0.1.0 that did not open whole"] = int(found != [0, 1, 2])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--messages", type=int, default=1_000_000, help="how many wait (default: %(default)s)")
    messages = parser.parse_args().messages
    with ExitStack() as stack:
        faults = Trial(stack, messages).run()
    print()
    for name, count in faults.items():
        print(f"{count:>8} {name}")
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    main()
