"""Streams and graph capture, with the behaviour of CuPy 14.2."""

from types import SimpleNamespace


class CaptureInvalidatedError(RuntimeError):
    status = 901


class Stream:
    def __init__(self, cupy):
        self.cupy, self.captured_launches, self.is_invalidated = cupy, [], False

    @property
    def is_capturing(self):
        return self in self.cupy.capturing_streams

    def use(self):
        self.cupy.thread.stream = self

    def __enter__(self):
        self.cupy.thread.stream_stack.append(self)
        self.use()
        return self

    def __exit__(self, *error):
        """Restores the enclosing `with` block's stream, and so forgets one that `use` chose."""
        stack = self.cupy.thread.stream_stack
        stack.pop()
        (stack[-1] if stack else self.cupy.default_stream).use()

    def synchronize(self):
        self.cupy.synchronize()

    def submit(self, launch):
        if self.is_invalidated:
            raise CaptureInvalidatedError
        if self.is_capturing:
            self.captured_launches.append(launch)
        else:
            launch()

    def begin_capture(self):
        self.cupy.capturing_streams.add(self)

    def end_capture(self):
        self.cupy.capturing_streams.remove(self)
        launches, self.captured_launches = self.captured_launches, []
        if self.is_invalidated:
            self.is_invalidated = False
            raise CaptureInvalidatedError

        def replay():
            self.cupy.record_event("replay", len(launches))
            for launch in launches:
                launch()

        return SimpleNamespace(launch=replay)
