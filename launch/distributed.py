"""Train one model on several processes or hosts. Process 0 alone writes files.

On one machine, where each process takes a GPU of its own if there are any, so that this needs two:
  python launch/distributed.py --processes=2 --config=configs/gunpoint.py
On several, with the same files and a shared workdir, on each host I:
  python launch/distributed.py --processes=N --rank=I --coordinator=HOST0:PORT --config=...
"""

import argparse
import socket
import subprocess
import sys
import time


def start_local(processes: int, arguments: list[str]) -> int:
    """Run all ranks on loopback; if one fails, end the others, which would wait for it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    common = [sys.executable, __file__, f"--processes={processes}", f"--coordinator={address}", "--local", *arguments]
    workers = [subprocess.Popen([*common, f"--rank={rank}"]) for rank in range(processes)]
    try:
        while None in (statuses := [worker.poll() for worker in workers]) and not any(statuses):
            time.sleep(0.1)
        return next(filter(None, statuses), 0)
    finally:
        for worker in workers:
            worker.kill()


def main() -> int:
    """Join the cluster, then hand all other flags to fmd_jax.main."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--rank", type=int)
    parser.add_argument("--coordinator", help="HOST:PORT of rank 0")
    parser.add_argument("--local", action="store_true", help="ranks share this machine, and take one GPU each")
    cluster, arguments = parser.parse_known_args()
    if cluster.rank is None:
        return start_local(cluster.processes, arguments)
    if not cluster.coordinator:
        parser.error("--rank needs --coordinator")

    import jax

    import fmd_jax.main

    jax.distributed.initialize(
        cluster.coordinator,
        cluster.processes,
        cluster.rank,
        local_device_ids=[cluster.rank] if cluster.local else None,
        coordinator_bind_address=cluster.coordinator if cluster.local else None,
    )
    return fmd_jax.main.main(arguments)


if __name__ == "__main__":
    sys.exit(main())
