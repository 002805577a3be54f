"""Ends the trainer pods of a dead node, so that they are replaced. Its argument is the service account's folder.

Kubernetes evicts such a pod, but only its kubelet can finish that. A Job with a pod failure policy waits for the phase
Failed, and Kubeflow's v1 operator for the pod to be gone. If the node is in fact alive, its daemon is one more host.
"""

import json
import os
import signal
import ssl
import sys
import time
import urllib.request
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

TRAINERS = "app.kubernetes.io/name=perdure,app.kubernetes.io/component=trainer"
MARGIN = timedelta(seconds=15)  # for a live kubelet to report the pod's end
PERIOD = 10  # seconds


def call(account: Path, method: str, path: str, body: object = None) -> tuple[Any, datetime]:
    """Send a request about this namespace's pods. Returns the answer, and the time by the API server's clock."""
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    url = f"https://{server}/api/v1/namespaces/{(account / 'namespace').read_text()}/pods{path}"
    headers = {
        "Authorization": f"Bearer {(account / 'token').read_text()}",  # read each time, since it is rotated
        "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
    }
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers, method=method)
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=account / "ca.crt"))
    with urllib.request.build_opener(urllib.request.ProxyHandler({}), tls).open(request, timeout=30) as answer:
        return json.load(answer), parsedate_to_datetime(answer.headers["Date"])


def end_overdue_pods(account: Path) -> None:
    pods, now = call(account, "GET", f"?labelSelector={TRAINERS}")
    for pod in pods["items"]:
        metadata = pod["metadata"]
        deadline = metadata.get("deletionTimestamp")  # the end of the grace period
        if not deadline or now < datetime.fromisoformat(deadline) + MARGIN:
            continue
        name, same_pod = metadata["name"], {"uid": metadata["uid"]}  # a replacement may have the same name
        if pod["status"]["phase"] not in ("Failed", "Succeeded"):
            call(account, "PATCH", f"/{name}/status", {"metadata": same_pod, "status": {"phase": "Failed"}})
            print(f"marked {name} as failed: its node has not ended it since {deadline}", flush=True)
        if metadata.get("deletionGracePeriodSeconds"):
            call(account, "DELETE", f"/{name}", {"gracePeriodSeconds": 0, "preconditions": same_pod})


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # process 1 ignores it otherwise
    while True:
        try:
            end_overdue_pods(Path(sys.argv[1]))
        except OSError as error:
            print(f"trying again in {PERIOD} s: {error}", flush=True)
        time.sleep(PERIOD)
