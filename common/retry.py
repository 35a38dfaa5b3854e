"""Going on after the device has run out of memory, in smaller pieces."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

from common import devices
from common.console import notice
from common.parallel import World

T = TypeVar("T")


def halving(work: Callable[[], T], cfg: Any, name: str, world: World, largest: int, smallest: int = 1) -> T:
    """Do `work`. Whenever it runs out of memory, halve the setting `name` and begin again.

    Above `largest` and below `smallest`, the setting has no effect. Several processes cannot do this, since the
    others wait inside a collective call; nor can a sharded model, which is left half gathered.
    """
    before = getattr(cfg, name)
    while True:
        size = min(getattr(cfg, name) or largest, largest)
        try:
            result = work()
            break
        except Exception as error:
            if not devices.out_of_memory(error) or size <= smallest or world.size > 1 or world.sharding:
                raise
        gc.collect()  # only here, outside `except`, has the traceback let go of the failed pass's tensors
        cfg.derive(**{name: max(smallest, size // 2)})
    if getattr(cfg, name) != before:
        notice(f"{world.device} ran out of memory, so the work was repeated with {name}={getattr(cfg, name)}")
    return result
