"""The program that each launched rank runs."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError, StageError
from pipeline.graph import usercode
from pipeline.training.launch import Failure


def main(folder: str, descriptor: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the launcher too, which ends the ranks
    channel = Connection(int(descriptor))
    os.set_inheritable(channel.fileno(), False)
    threading.Thread(target=_die_with_launcher, args=[channel], daemon=True).start()

    def send(kind: str, value: Any) -> None:
        channel.send_bytes(pickle.dumps((kind, value)))

    rank = int(os.environ["RANK"])
    try:
        send("result", _work(Path(folder), rank, send))
    except Exception as cause:
        now = time.time()
        error = cause if isinstance(cause, PipelineError) else StageError(f"rank {rank}: {usercode.describe(cause)}")
        send("failure", Failure(error, traceback.format_exc(), now))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # tearing torch down takes a second, and can hang once a peer is gone


def _work(folder: Path, rank: int, send: Any) -> Any:
    sys.path[:], folders, resources, payload = pickle.loads((folder / "work").read_bytes())
    usercode.use_folders(folders)

    import torch.distributed as dist

    from pipeline.training.world import World, choose_device

    device = choose_device(resources, rank)
    # A file, because torch's TCP store listens on every interface.
    rendezvous = f"file://{folder}/rendezvous"
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", init_method=rendezvous, rank=rank, world_size=resources.ranks
    )
    result = pickle.loads(payload)(World(rank, resources.ranks, device, lambda event: send("event", event)))
    dist.barrier()
    return result if rank == 0 else None


def _die_with_launcher(channel: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        channel.recv_bytes()  # the launcher sends nothing, so this returns when it is gone
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
