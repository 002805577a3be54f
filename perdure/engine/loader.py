"""A data loader whose position is global, so that it resumes exactly with any number of ranks or workers."""

from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    default_collate,
    get_worker_info,
)

from perdure.engine import order, rng, signals
from perdure.errors import UsageError
from perdure.events import printable

_LISTED = 64  # sample ids in a message


class Batch(NamedTuple):
    data: Any
    weight: float  # this rank's share of the global batch, times the number of ranks
    end: int  # how many samples the epoch has consumed once this batch is trained on
    indices: str  # as text, which pinning and a worker's queue pass on at no cost


class _Request(NamedTuple):
    indices: list[Any]
    seed: int
    weight: float
    end: int


class Loader:
    """Splits each global batch of `dataset` over the ranks.

    Randomness in the dataset and in `collate_fn` is seeded from the batch's position. A `sampler` or
    `batch_sampler` describes the whole job, not one rank. With tensor parallelism, `group` is the process group that
    the data is divided over. Other keywords go to `DataLoader`.
    """

    def __init__(
        self,
        dataset: Any,
        global_batch_size: int | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        self.dataset = dataset
        self.global_batch_size = global_batch_size
        self.shuffle = shuffle
        self.seed = int(seed)
        self.drop_last = drop_last
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self.group = group
        self._check(options)
        self._epoch = 0
        self._requests = _Requests()
        # With no generator of its own, a DataLoader would draw from the script's stream at each epoch.
        options["generator"] = options.get("generator") or torch.Generator()
        self._loader: DataLoader[Any] = DataLoader(
            _Fetcher(dataset, collate_fn or default_collate),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            worker_init_fn=signals.ShieldedInit(partial(_start_worker, worker_init_fn)),
            **options,
        )

    def __len__(self) -> int:
        """The number of steps in an epoch."""
        counted = next(part for part in (self.batch_sampler, self.sampler, self.dataset) if part is not None)
        if not isinstance(counted, Sized):
            raise TypeError(f"{type(counted).__name__} has no length")
        if self.global_batch_size is None:
            return len(counted)
        whole, rest = divmod(len(counted), self.global_batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        """This rank's batches outside `job.steps`, as for validation: no padding, so each sample comes once."""
        return (batch.data for batch in self._batches(self._epoch, 0) if batch.weight)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch for plain iteration. `job.steps` needs no such call."""
        self._epoch = epoch

    def _batches(self, epoch: int, consumed: int) -> Iterator[Batch]:
        self._requests.make = partial(self._rank_requests, epoch, consumed)
        with signals.blocked():
            return iter(self._loader)

    def _rank_requests(self, epoch: int, consumed: int) -> Iterator[_Request]:
        rank, ranks = (dist.get_rank(self.group), dist.get_world_size(self.group)) if dist.is_initialized() else (0, 1)
        for indices in self._global_batches(epoch, consumed):
            each, extra = divmod(len(indices), ranks)
            first, count = rank * each + min(rank, extra), each + (rank < extra)
            seed = rng.derive("batch", self.seed, epoch, consumed + first)
            consumed += len(indices)
            # A rank with no samples must still join the step's collectives. Two, for BatchNorm refuses one.
            mine = indices[first : first + count] or [indices[0], indices[-1]]
            yield _Request(mine, seed, count * ranks / len(indices), consumed)

    def _global_batches(self, epoch: int, consumed: int) -> Iterator[list[Any]]:
        seed = rng.derive("order", self.seed, epoch)
        if self.batch_sampler is not None:
            copies = order.sampled(self.batch_sampler, epoch, seed, block=1)
            for batch in map(list, copies):
                if len(batch) > consumed:
                    yield batch[consumed:]
                consumed = max(0, consumed - len(batch))
            return
        indices: Iterator[Any]
        if self.sampler is not None:
            indices = islice(order.sampled(self.sampler, epoch, seed), consumed, None)
        elif self.shuffle:
            indices = order.shuffled(len(self.dataset), seed, consumed)
        else:
            indices = iter(range(consumed, len(self.dataset)))
        while batch := list(islice(indices, self.global_batch_size)):
            if len(batch) == self.global_batch_size or not self.drop_last:
                yield batch

    def _check(self, options: dict[str, Any]) -> None:
        size, samplers = self.global_batch_size, (self.sampler, getattr(self.batch_sampler, "sampler", None))
        if isinstance(self.dataset, IterableDataset):
            raise UsageError("Loader needs a dataset with indices; give job.steps a DataLoader for an iterable one")
        if "batch_size" in options:
            raise UsageError("Loader takes global_batch_size, the sum over all ranks, in place of batch_size")
        if not options.get("in_order", True):
            raise UsageError("Loader cannot resume with in_order=False")
        if any(isinstance(sampler, DistributedSampler) for sampler in samplers):
            raise UsageError("Loader splits batches over ranks itself: drop the DistributedSampler, use shuffle=")
        if self.batch_sampler is not None:
            if size is not None or self.shuffle or self.drop_last or self.sampler is not None:
                raise UsageError("batch_sampler goes without global_batch_size, shuffle, sampler and drop_last")
        elif not isinstance(size, int) or size < 1:
            raise UsageError(f"global_batch_size must be a positive integer, not {size!r}")
        if self.shuffle and self.sampler is not None:
            raise UsageError("Loader takes shuffle=True or a sampler, not both")


class _Requests:
    """One sampler for all epochs, so that persistent workers persist."""

    make: Callable[[], Iterator[_Request]]

    def __iter__(self) -> Iterator[_Request]:
        return self.make()


class _Fetcher:
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset = dataset
        self._collate = collate

    def __getitem__(self, request: _Request) -> Batch:
        with rng.seeded(request.seed):
            if fetch_many := getattr(self.dataset, "__getitems__", None):
                samples = fetch_many(request.indices)
            else:
                samples = [self.dataset[index] for index in request.indices]
            return Batch(self._collate(samples), request.weight, request.end, listed(request.indices))


def listed(indices: list[Any]) -> str:
    more = f" and {len(indices) - _LISTED:,} more" if len(indices) > _LISTED else ""
    return printable(", ".join(map(str, indices[:_LISTED]))) + more


def _start_worker(users_init: Callable[[int], None] | None, worker_id: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's code expects its own dataset there
    if users_init:
        users_init(worker_id)


def _unchanged(batch: Any) -> Any:
    return batch
