"""Seeded faults for a group of processes and their database."""

import random
import signal
import time


class Chaos:
    """Keeps ``count`` processes from ``start()`` alive, and strikes at them, at the proxy and at the server.

    ``commits`` are texts that mark a commit on its way through the proxy, and ``extra`` are further faults.
    """

    def __init__(self, seed, start, count, cluster, proxy, *, commits, freeze_for, extra=()):
        self._chance = random.Random(seed)
        self._start = start
        self._cluster = cluster
        self._proxy = proxy
        self._commits = commits
        self._freeze_for = freeze_for
        self._faults = [self.kill, self.freeze, self.crash, proxy.cut, self.stall, self.cut_commits, *extra]
        self.processes = [start() for _ in range(count)]

    def rage(self, rounds, progress):
        """Each round has every fault once, in a random order. ``progress()`` waits for work between the blows."""
        for _ in range(rounds):
            for fault in self._chance.sample(self._faults, len(self._faults)):
                progress()
                time.sleep(self._chance.uniform(0, 0.2))
                fault()

    def victim(self):
        return self._chance.choice(self.processes)

    def kill(self):
        victim = self.victim()
        victim.end()
        self.processes[self.processes.index(victim)] = self._start()

    def freeze(self):
        victim = self.victim()
        victim.send_signal(signal.SIGSTOP)
        self._freeze_for(victim)
        victim.send_signal(signal.SIGCONT)

    def crash(self):
        self._cluster.crash()
        self._cluster.start()

    def stall(self):
        self._proxy.freeze()
        time.sleep(self._chance.uniform(0.2, 1.5))
        self._proxy.thaw()

    def cut_commits(self):
        for needle in self._commits:
            for deliver in (True, False):
                self._proxy.cut_at(needle, deliver=deliver)
