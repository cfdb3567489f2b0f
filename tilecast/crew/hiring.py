"""From the names of devices and of a back end to a crew."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from tilecast.crew.crew import Crew, LocalWorker, Worker
from tilecast.devices import present_gpus
from tilecast.hardware_models.errors import InvalidInputError
from tilecast.opening import StoreChoice
from tilecast.selector import Selector

# Takes a device and a store. For a cluster, it must survive pickling.
Opener = Callable[[str, StoreChoice], Selector]
BACKENDS = ("local", "ray")


@contextmanager
def hired(
    opener: Opener,
    device: str,
    store: StoreChoice,
    backend: str = "local",
    most: int | None = None,
) -> Iterator[Crew]:
    """`device` is one, several with commas, or auto for every GPU. It takes at `most` so many."""
    if backend not in BACKENDS:
        raise InvalidInputError(f"unknown back end {backend!r}; use {' or '.join(BACKENDS)}")
    if most is not None and most < 1:
        raise InvalidInputError(f"{most} workers can do nothing; ask for 1 or more")
    with ExitStack() as stack:
        workers: list[Worker]
        if backend == "ray":
            from tilecast.crew.cluster import cluster_workers

            workers = [*stack.enter_context(cluster_workers(opener, device, store, most))]
        else:
            names = _local_names(device)[:most]
            workers = [LocalWorker(stack.enter_context(opener(n, store)), n) for n in names]
        yield stack.enter_context(closing(Crew(workers)))


def _local_names(device: str) -> list[str]:
    name = device.strip().lower()
    if name == "auto":
        return list(present_gpus()) or ["cpu"]
    # A table's name may have a comma.
    if name.startswith("replay:"):
        return [device]
    return list(dict.fromkeys(each.strip() for each in device.split(",")))
