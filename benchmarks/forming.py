"""How many requests a real etcd serves while a group forms. The members are real, and have no workers."""

import argparse
import asyncio
import resource
import tempfile
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.etcd import Etcd
from tests.support.members import Peer, settings


def requests_served(etcd: Etcd) -> int:
    """By etcd's own count."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{etcd.endpoint}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = [sample for family in families if family.name == "grpc_server_msg_received" for sample in family.samples]
    return int(sum(sample.value for sample in samples))


async def form(etcd: Etcd, count: int) -> tuple[int, float]:
    # The members share one core, so the lease is long enough for all of them to read the store in turn.
    each = settings(etcd.endpoint, (count, count), ttl=120, join_timeout=1800)
    before, began = requests_served(etcd), time.monotonic()
    peers = [Peer(each) for _ in range(count)]

    async def take_part(peer: Peer) -> tuple[str, ...]:
        await peer.join("benchmark", 1, "", lambda: False)
        return tuple(await peer.regroup())

    (group,) = set(await asyncio.gather(*map(take_part, peers)))
    assert len(group) == count
    assert all(await asyncio.gather(*(peer.is_current() for peer in peers)))  # by now their last writes are in
    result = requests_served(etcd) - before, time.monotonic() - began
    await asyncio.gather(*(peer.close() for peer in peers))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, nargs="+", default=[16, 64, 256, 512])
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("\nRequests to etcd to form a group")
    with asyncio.Runner() as runner:  # one loop for all, since gRPC still calls into it after its channels have closed
        for count in parser.parse_args().members:
            with tempfile.TemporaryDirectory() as folder, Etcd(Path(folder)) as etcd:
                requests, seconds = runner.run(form(etcd, count))
            print(f"  {count:4} members {requests:6} requests  {requests / count:5.2f} each  in {seconds:.1f} s")


if __name__ == "__main__":
    main()
