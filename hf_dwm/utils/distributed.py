"""This process's rank under `accelerate launch`."""

import os


def _is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_main_process() -> bool:
    """Return whether this is rank 0. Without a WORLD_SIZE above 1, RANK is ignored."""
    return not _is_distributed() or os.environ.get("RANK", "0") == "0"


class ProcessGroup:
    """This process's `index` among `count` processes.

    A single process does not import Accelerate, which takes longer than marking most datasets.
    """

    def __init__(self) -> None:
        self.index, self.count, self._state = 0, 1, None
        if _is_distributed():
            from accelerate import PartialState

            self._state = PartialState(cpu=True)
            self.index, self.count = self._state.process_index, self._state.num_processes

    def wait_for_all(self) -> None:
        """Block until all processes have called this method."""
        if self._state:
            self._state.wait_for_everyone()
