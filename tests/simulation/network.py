"""Virtual time, processes and connections. One seed decides every delay, loss and duplicate."""

import heapq
import itertools
import random
from abc import ABC, abstractmethod

# The wall clock at virtual time 0.
START_UNIX_S = 1_800_000_000.0
# Chances for each message, while the storm lasts.
SLOW, LOST, REPEATED = 0.03, 0.02, 0.03
LONGEST_DELAY_S = 2.0


class Network:
    def __init__(self, seed, trace):
        self.random = random.Random(seed)
        self.now_s = 0.0
        self.storm_until_s = 0.0
        self.events = 0
        self.cuts = {}  # for a process or a pair of them, when it can be reached again
        self._trace = trace
        self._heap = []
        self._order = itertools.count()

    def note(self, who, *what):
        if self._trace is not None:
            self._trace.append(" ".join(map(str, (f"{self.now_s:8.3f} {who:<14}", *what))))

    def in_storm(self, chance):
        return self.now_s < self.storm_until_s and self.random.random() < chance

    def at(self, time_s, process, action, *args):
        """Dropped if the process dies first, and put off while it is frozen."""
        life = process and process.life
        place = time_s, next(self._order)
        heapq.heappush(self._heap, (time_s, place, process, life, action, args))

    def run_until(self, end_s, most_events):
        heap = self._heap
        while heap and heap[0][0] <= end_s and self.events < most_events:
            self.now_s, place, process, life, action, args = heapq.heappop(heap)
            if process and process.life != life:
                continue
            if process and process.frozen_until_s > self.now_s:
                # It keeps its place, even if a second freeze puts it off again.
                heapq.heappush(heap, (process.frozen_until_s, place, process, life, action, args))
                continue
            self.events += 1
            action(*args)
        self.now_s = end_s

    def arrival_s(self, source, target):
        """A partition holds a message back, as TCP does."""
        leaves_s = self.now_s
        if cuts := self.cuts:
            keys = source, target, (source, target)
            leaves_s = max(leaves_s, *(cuts.get(key, 0.0) for key in keys))
        longest_s = LONGEST_DELAY_S if self.in_storm(SLOW) else 0.02
        return leaves_s + longest_s * self.random.random()


class Process(ABC):
    """A subclass keeps all that a crash loses in attributes that `boot` sets."""

    def __init__(self, network, name):
        self.network, self.name = network, name
        self.up = False
        self.life = 0
        self.frozen_until_s = 0.0
        self.skew_s = 0.0
        self.ends = []

    def __repr__(self):
        return self.name

    @abstractmethod
    def boot(self): ...

    def clock_s(self):
        return START_UNIX_S + self.network.now_s + self.skew_s

    def note(self, *what):
        self.network.note(self.name, *what)

    def after(self, delay_s, action, *args):
        self.network.at(self.network.now_s + delay_s, self, action, *args)

    def every(self, period_s, action):
        def tick():
            self.after(period_s, tick)
            action()

        self.after(period_s * self.network.random.random(), tick)

    def start(self):
        if not self.up:
            self.note("starts")
            self.up = True
            self.boot()

    def crash(self):
        for end in list(self.ends):
            end.close()
        self.up, self.frozen_until_s = False, 0.0
        self.life += 1

    def call(self, server, handle, on_reply, on_error):
        """Runs `handle(reply)` in the server, at most once. An error does not say whether it ran.

        Calls overtake each other, and one whose caller has died still arrives.
        """
        network, life = self.network, self.life

        def answer(action, *args):
            if self.life == life:
                network.at(network.arrival_s(server, self), self, action, *args)

        def reply(value):
            if value is REFUSED or network.in_storm(LOST):
                return answer(on_error)
            return answer(on_reply, value)

        def arrive():
            if not server.up or network.in_storm(LOST):
                answer(on_error)
            elif server.frozen_until_s > network.now_s:
                network.at(server.frozen_until_s, None, arrive)
            else:
                handle(reply)

        network.at(network.arrival_s(self, server), None, arrive)

    def connect(self, server, accept, on_message, on_close):
        """Opens a stream. `accept(end)` runs in the server, and sets the handlers of its end."""
        near, far = End(self), End(server)
        near.peer, far.peer = far, near
        near.on_message, near.on_close = on_message, on_close
        near.open()
        life = server.life

        def arrive():
            if server.up and server.life == life:  # or its first messages went to a dead process
                far.open()
                server.after(0.0, accept, far)
            else:
                far.transmit(near.reset)

        near.last_s = self.network.arrival_s(self, server)
        self.network.at(near.last_s, None, arrive)
        near.last_s += 1e-6
        return near


REFUSED = object()  # a reply that reaches the caller as an error


class End:
    """One end of a stream. Messages arrive in order, and a reset loses those on their way."""

    def __init__(self, process):
        self.process = process
        self.peer = None
        self.is_open = False
        self.last_s = 0.0
        self.on_message = self.on_close = lambda *_: None

    def open(self):
        self.is_open = True
        self.process.ends.append(self)

    def send(self, message, *, repeatable=False):
        for _ in range(2 if repeatable and self.process.network.in_storm(REPEATED) else 1):
            if self.is_open:
                self.transmit(self.peer.receive, message)

    def transmit(self, action, *args):
        network, target = self.process.network, self.peer.process
        self.last_s = max(self.last_s, network.arrival_s(self.process, target))
        network.at(self.last_s, target, action, *args)

    def receive(self, message):
        if self.is_open:
            self.on_message(message)

    def close(self):
        if self.is_open:
            self.is_open = False
            self.process.ends.remove(self)
            self.transmit(self.peer.reset)

    def reset(self):
        if self.is_open:
            self.close()
            self.on_close()
