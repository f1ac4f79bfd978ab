"""A server process that a test can kill, freeze and start again."""

import signal

from rollpool.cli.child import Child


class Process(Child):
    """A subclass that is restarted has `wait_ready`."""

    def kill(self):
        """`kill -9` of this process alone, as in a crash."""
        self.signal(signal.SIGKILL)
        self.wait()

    def terminate(self):
        """SIGTERM. Returns the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait(30)

    def freeze(self):
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def restart(self):
        """Kills it if it still runs, starts it on the same port, and waits until it serves."""
        if self.alive:
            self.kill()
        self.start()
        self.wait_ready()
