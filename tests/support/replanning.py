"""Change or watch a planner, whose earlier results the gate would otherwise go on serving."""

from opreg.runtime import trace


class Replanning:
    """What the `planners` fixture gives. No route is carried into its test, or out of it."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self._is_tracing = False
        traced_lesson = trace.traced_lesson

        def tracing(*args):
            self._is_tracing = True
            try:
                return traced_lesson(*args)
            finally:
                self._is_tracing = False

        monkeypatch.setattr(trace, "traced_lesson", tracing)

    def set(self, module, **constants):
        for name, value in constants.items():
            self._monkeypatch.setattr(module, name, value)

    def watch(self, module, name):
        """A list of the function's positional arguments, at each call that is not for a trace."""
        calls, function = [], getattr(module, name)

        def watched(*args, **kwargs):
            if not self._is_tracing:
                calls.append(args)
            return function(*args, **kwargs)

        self._monkeypatch.setattr(module, name, watched)
        return calls
