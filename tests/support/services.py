"""The smallest service, for testing the lifecycle that all of them share."""

from wsqueue.core.service import Run, Service


def idle(run):
    run.stopping.wait()


class Toy(Service):
    """Runs ``work(run)``, and calls ``wake()`` when it is asked to stop."""

    def __init__(self, work=idle, wake=lambda: None):
        super().__init__()
        self.work, self.wake = work, wake
        self.runs = []

    def _new_run(self):
        self.runs.append(_ToyRun(self.work, self.wake))
        return self.runs[-1]

    def stats(self):
        return {"runs": len(self.runs)}


class _ToyRun(Run):
    def __init__(self, work, wake):
        super().__init__("toy")
        self._work, self._wake = work, wake

    def work(self):
        self._work(self)

    def wake(self):
        self._wake()

    def left(self):
        return "3 toys are left"
