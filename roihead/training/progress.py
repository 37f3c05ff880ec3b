"""Shows how far a run is: as a bar on a terminal, and as an occasional line in a log."""

import sys
import time

from tqdm import tqdm

from .processes import Processes

# A log gets a line after 10% of the time so far, within these limits. So a day's run writes about 180.
_MIN_SECONDS_BETWEEN_LINES = 15
_MAX_SECONDS_BETWEEN_LINES = 600
_SHARE_BETWEEN_LINES = 0.1


class Progress:
    """The progress from `first_step` to `steps`. Call `close` at the end."""

    def __init__(self, first_step: int, steps: int, processes: Processes) -> None:
        self._first_step = first_step
        self._step = first_step
        self._steps = steps
        self._processes = processes
        self._began = time.monotonic()
        self._next_line = float(_MIN_SECONDS_BETWEEN_LINES)  # in seconds from the beginning
        self._is_logged = not (sys.stdout.isatty() and sys.stderr.isatty())
        hide_bar = None if processes.is_main else True  # None shows it on a terminal
        self._bar = tqdm(desc="training", total=steps, initial=first_step, disable=hide_bar)

    def advance(self, loss: float) -> None:
        """Counts one step."""
        self._step += 1
        self._bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        self._bar.update()
        elapsed = time.monotonic() - self._began
        if self._is_logged and elapsed >= self._next_line:
            self._processes.print(
                f"Step {self._step:,} of {self._steps:,}: loss {loss:.3f}, {tqdm.format_interval(elapsed)} so far, "
                f"{self.time_left()}"
            )
            wait = max(_SHARE_BETWEEN_LINES * elapsed, _MIN_SECONDS_BETWEEN_LINES)
            self._next_line = elapsed + min(wait, _MAX_SECONDS_BETWEEN_LINES)

    def time_left(self) -> str:
        """Returns words such as "05:10 left", at the pace so far. Call it after a step."""
        step_seconds = (time.monotonic() - self._began) / (self._step - self._first_step)
        return f"{tqdm.format_interval(step_seconds * (self._steps - self._step))} left"

    def close(self) -> None:
        self._bar.close()
