"""The order of work on the device: one queue, its events, and captured graphs."""

from collections import deque
from contextlib import contextmanager


class Queue:
    """Work is a callable that is called when it is issued, and returns the callable that does the job.

    The two steps let a launch look at memory when it is issued, and again whenever a graph is replayed.
    """

    def __init__(self):
        self.graph = None  # The graph that is being captured, if any.
        self._held = deque()
        self._stalls = 0

    def submit(self, work):
        if self.graph is not None:
            self.graph.work.append(work)
            return
        self._held.append(work())
        if not self._stalls:
            self.run_until(lambda: False)

    def run_until(self, is_done):
        try:
            while self._held and not is_done():
                self._held.popleft()()
        except BaseException:
            self._held.clear()  # A card runs nothing after a fault either.
            raise

    def holds(self, job):
        return job in self._held

    def refuse_while_capturing(self):
        if self.graph is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    @contextmanager
    def stalled(self):
        self._stalls += 1
        try:
            yield
        finally:
            self._stalls -= 1
            if not self._stalls:
                self.run_until(lambda: False)

    @contextmanager
    def capture(self):
        self.refuse_while_capturing()
        self.graph = Graph(self)
        try:
            yield self.graph
        finally:
            self.graph = None


class Graph:
    def __init__(self, queue):
        self.work = []
        self._queue = queue

    def replay(self):
        """Issues the captured work again. Launches keep their arguments, and get the present regions."""
        self._queue.refuse_while_capturing()
        for work in self.work:
            self._queue.submit(work)


class Event:
    """Like `torch.cuda.Event`. It counts as reached until it is first recorded."""

    def __init__(self, queue):
        self._queue = queue
        self._marker = None
        self._is_captured = False

    def record(self, stream=None):
        """There is one queue, so `stream` makes no difference."""

        def marker():
            pass

        self._marker, self._is_captured = marker, self._queue.graph is not None
        self._queue.submit(lambda: marker)

    def query(self):
        self._queue.refuse_while_capturing()
        if self._is_captured:
            raise RuntimeError("CUDA error: operation not permitted on an event last recorded in a capture")
        return not self._queue.holds(self._marker)

    def synchronize(self):
        """Runs the held work as far as this event, even in a stall, since the host would wait for it."""
        if not self.query():
            self._queue.run_until(self.query)
