"""Suspends a task at a named point, so that a test can act while that task is in progress."""

import threading


class _Coroutine(threading.Thread):
    """A thread that runs only while the thread that called `switch` waits, so runs are repeatable."""

    def __init__(self, task, function):
        super().__init__(daemon=True)
        self.task, self._function = task, function
        self._may_run, self._has_yielded = threading.Semaphore(0), threading.Semaphore(0)
        self._injected_error = self._raised_error = None
        self.start()

    def run(self):
        self._may_run.acquire()
        try:
            self._function()
        except BaseException as error:
            self._raised_error = error
        self._has_yielded.release()

    def switch(self, error=None):
        """Run until the function pauses or ends. `error` is raised where it has paused."""
        self._injected_error = error
        self._may_run.release()
        self._has_yielded.acquire()
        if self._raised_error:
            raise self._raised_error

    def pause(self):
        self._has_yielded.release()
        self._may_run.acquire()
        if self._injected_error:
            raise self._injected_error


class TaskSuspender:
    """Suspends the next task that reaches each of `armed_points`."""

    def __init__(self):
        self.armed_points = set()
        self._coroutines_by_point = {}

    @property
    def suspended_points(self):
        return list(self._coroutines_by_point)

    def is_suspended(self, task):
        return any(coroutine.task is task for coroutine in self._coroutines_by_point.values())

    def run_task(self, task, function):
        """Call `function` for `task`, and return once it has ended or is suspended."""
        if self.armed_points:
            _Coroutine(task, function).switch()
        else:
            function()

    def reach_point(self, point):
        """Suspend the calling task if `point` is armed."""
        thread = threading.current_thread()
        is_free = point not in self._coroutines_by_point
        if point in self.armed_points and is_free and isinstance(thread, _Coroutine):
            self.armed_points.remove(point)
            self._coroutines_by_point[point] = thread
            thread.pause()

    def resume_task(self, point, error=None):
        """Disarm `point`, and continue the task that is suspended there by raising `error`, if any."""
        self.armed_points.discard(point)
        if coroutine := self._coroutines_by_point.pop(point, None):
            coroutine.switch(error)
