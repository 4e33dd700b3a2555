"""Progress bars, on standard error and from one process only."""

from collections.abc import Iterable

from tqdm.auto import tqdm

from hf_dwm.utils.distributed import is_main_process


def show_progress[Item](
    items: Iterable[Item], description: str, total: int | None = None, unit: str = "it"
) -> Iterable[Item]:
    """Wrap `items` in a progress bar that appears after 1 s. `TQDM_DISABLE=1` disables it."""
    if not is_main_process():
        return items
    return tqdm(items, desc=description, total=total, unit=unit, delay=1, mininterval=0.5)
