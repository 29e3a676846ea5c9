"""Progress bars for Python callers, shown only where a person is watching."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

from moot.core.progress import Progress, no_progress


def is_watched() -> bool:
    """Whether standard error is a terminal or a notebook."""
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


@contextmanager
def loading_bar() -> Iterator[Progress]:
    """One line that follows a model's download, compilation and loading, and is erased at the end."""
    bar: tqdm | None = None

    def show(stage: str, done: int, total: int) -> None:
        nonlocal bar
        if bar is None or bar.desc != stage:
            shown.close()
            shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}" if total else "{desc}"
            bar = shown.enter_context(
                tqdm(desc=stage, total=total, bar_format=shape, leave=False, miniters=0)
            )
        bar.total = total
        bar.update(done - bar.n)

    with ExitStack() as shown:
        yield show if is_watched() else no_progress
