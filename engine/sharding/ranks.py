"""How the ranks of one engine talk to each other, on `torch.distributed`. All are on one machine.

Every call is a collective: all the ranks must make it, and in the same order.

Tensors travel by NCCL between GPUs, and by Gloo between CPUs. Objects always travel by Gloo, so
that reading one never waits for a GPU.
"""

import logging
import os
import pickle
import sys
import threading
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from engine.config import StartupError
from engine.sharding.shard import WHOLE, Shard

Picklable = TypeVar("Picklable")

_log = logging.getLogger("rayloom")

# A rank may wait for any length of time for a plan, or for another rank's download. It is for
# whoever started the ranks to notice one that is lost, and to end them all.
_FOR_EVER = timedelta(days=3650)
# From when all ranks have met until NCCL has carried its first sum, which takes seconds.
_NCCL_JOIN_S = 120
# A receiver must know a message's size. So a broadcast starts with a frame of this size, which
# has its length first, and room for a decode step of some 900 sequences. Any rest follows.
_FRAME_BYTES, _LENGTH_BYTES = 32 * 2**10, 8


class Ranks:
    """This class is a rank that is alone. Its subclasses have others to talk to."""

    shard = WHOLE

    def all_reduce(self, x: Tensor) -> None:
        """Replace a contiguous tensor by its sum over the ranks, which is the same on each."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Each rank's tensor, along a new first axis."""
        return x[None]

    def all_gather_object(self, own: Picklable) -> list[Picklable]:
        """Each rank's object. It waits for the slowest rank, and so is only for a start."""
        return [own]


ALONE = Ranks()


class GlooGroup(Ranks):
    """Ranks on CPUs. It needs no global state of torch's, so its ranks may also be threads."""

    def __init__(self, shard: Shard, meeting_file: Path) -> None:
        """Waits for the others. They find each other through a file, which opens no port."""
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = loopback
        self.shard = shard
        # How long a CPU waits for the tensors of the others.
        self.timeout = _FOR_EVER
        self._store = distributed.FileStore(str(meeting_file), shard.size)
        self._store.set_timeout(_FOR_EVER)
        prefixed = distributed.PrefixStore("gloo", self._store)
        self._gloo: Any = distributed.ProcessGroupGloo(prefixed, shard.rank, shard.size, _FOR_EVER)
        self._broadcasts: list[Any] = []

    def all_reduce(self, x: Tensor) -> None:
        # Gloo's own adds in an order that depends on a row's place in its batch.
        first, *others = self.all_gather(x)
        x.copy_(first)
        for other in others:
            x += other

    def all_gather(self, x: Tensor) -> Tensor:
        # It goes straight to each rank, since each hop of Gloo's ring waits for a thread to wake.
        gathered, rank = x.new_empty(self.shard.size, *x.shape), self.shard.rank
        gathered[rank] = x
        others = [other for other in range(self.shard.size) if other != rank]
        transfers = [self._gloo.recv([gathered[other]], other, 0) for other in others]
        transfers += [self._gloo.send([gathered[rank]], other, 0) for other in others]
        for transfer in transfers:
            transfer.wait(self.timeout)
        return gathered

    def all_gather_object(self, own: Picklable) -> list[Picklable]:
        gathered = []
        for source in range(self.shard.size):
            if source == self.shard.rank:
                self.broadcast_object(own)
            gathered.append(own if source == self.shard.rank else self.receive_object(source))
        return gathered

    def broadcast_object(self, message: object) -> None:
        """Send an object to all the others. Gloo's threads do that, and this does not wait."""
        pickled = pickle.dumps(message, protocol=5)
        data = bytearray(len(pickled).to_bytes(_LENGTH_BYTES) + pickled).ljust(_FRAME_BYTES)
        self.flush()
        self._broadcasts = [self._broadcast(data, 0, _FRAME_BYTES, self.shard.rank)]
        if len(data) > _FRAME_BYTES:
            self._broadcasts.append(self._broadcast(data, _FRAME_BYTES, len(data), self.shard.rank))

    def flush(self) -> None:
        """Wait until the last broadcast has left, and raise if it could not."""
        for broadcast in self._broadcasts:
            broadcast.wait()

    def receive_object(self, source: int = 0) -> Any:
        """Wait for the source rank's next broadcast."""
        frame = bytearray(_FRAME_BYTES)
        self._broadcast(frame, 0, _FRAME_BYTES, source).wait()
        data = frame.ljust(_LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES]))
        if len(data) > _FRAME_BYTES:
            self._broadcast(data, _FRAME_BYTES, len(data), source).wait()
        return pickle.loads(memoryview(data)[_LENGTH_BYTES:])

    def _broadcast(self, data: bytearray, start: int, end: int, source: int) -> Any:
        part = torch.frombuffer(data, dtype=torch.uint8, offset=start, count=end - start)
        return self._gloo.broadcast(part, source)


class NcclGroup(GlooGroup):
    """Each rank is a process that sees all the group's GPUs, and drives the one of its number.

    A collective is only queued on the device, like a kernel, so a CUDA graph can hold it.
    """

    def __init__(self, shard: Shard, meeting_file: Path) -> None:
        super().__init__(shard, meeting_file)
        torch.cuda.set_device(shard.rank)
        _log.info("Joining %d GPUs through NCCL.", shard.size)
        # No timeout of torch's ends a wait inside NCCL's own start, so a thread does the waiting.
        joined: Future[None] = Future()
        threading.Thread(target=self._join, args=(joined,), name="NCCL", daemon=True).start()
        try:
            error = joined.exception(_NCCL_JOIN_S)
        except TimeoutError:
            raise StartupError(
                f"NCCL has not joined the {shard.size} GPUs after {_NCCL_JOIN_S} s. Copies "
                "between them may be blocked, as by an IOMMU, and NCCL_P2P_DISABLE=1 avoids "
                "those. NCCL_DEBUG=INFO shows where it waits"
            ) from None
        if error:
            # NCCL gives the cause on the last of several lines.
            cause = " ".join(str(error).split())
            raise StartupError(f"NCCL cannot join the {shard.size} GPUs: {cause}") from error

    def _join(self, joined: Future[None]) -> None:
        rank, size = self.shard.rank, self.shard.size
        try:
            torch.cuda.set_device(device := torch.device("cuda", rank))
            distributed.init_process_group(
                "nccl", store=self._store, rank=rank, world_size=size, device_id=device
            )
            # NCCL opens its paths between the GPUs only in the first collective.
            self.all_reduce(ones := torch.ones(1, device=device))
            if ones.item() != size:
                raise RuntimeError(f"a 1 from each adds up to {ones.item():g}")
        except Exception as error:  # torch raises ValueError too
            joined.set_exception(error)
        else:
            joined.set_result(None)

    def all_reduce(self, x: Tensor) -> None:
        distributed.all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.shard.size, *x.shape)
        distributed.all_gather(list(gathered), x.contiguous())
        return gathered


def join_group(shard: Shard, meeting_file: Path, device: torch.device) -> GlooGroup:
    return (GlooGroup if device.type == "cpu" else NcclGroup)(shard, meeting_file)
