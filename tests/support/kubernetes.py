"""A real API server and controller manager, and in place of a kubelet a loop that runs each pod as a local process.

A pod gets namespaces of its own: an address, a name, a read-only root, its volumes, and its command as process 1.
It also gets a node of its own. One with a service account stays on the network of the API server.
"""

import base64
import json
import re
import secrets
import signal
import ssl
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.etcd import Certificates, free_port
from tests.support.launch import TESTS, find_server, wait_for

_CONTROLLERS = "job,deployment,replicaset,statefulset,serviceaccount,disruption,garbagecollector,podgc"
_CONTROLLERS += ",taint-eviction-controller,daemonset"  # the first needs an index of pods that the second builds
_ENTER = """
    for volume in $1; do mount --bind "$volume" "$volume"; done
    mount -o remount,bind,ro /
    shift
    exec "$@"
"""


class Kubernetes:
    def __init__(self, host, etcd, network):
        self.runs = {}  # by the pod's name, and the newest where a name is used again
        self._host, self._network = host, network
        self._addresses, self._nodes, self._ended = {}, {}, set()
        self._hosts_file = host.write("hosts", "127.0.0.1 localhost\n")
        keys, self._token, port = Certificates(host.folder), secrets.token_hex(), free_port()
        self._url, self._port, self._authority = f"https://127.0.0.1:{port}", port, keys.authority
        self._tls = ssl.create_default_context(cafile=keys.authority)
        tokens = host.write("tokens", f"{self._token},admin,admin,system:masters\n")
        server = {
            "etcd-servers": f"http://{etcd.endpoint}",
            "token-auth-file": tokens,
            "authorization-mode": "RBAC",
            "cert-dir": host.folder,
            "bind-address": "127.0.0.1",
            "secure-port": port,
            "advertise-address": network.ADDRESS,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.1.0.0/24",
            "tls-cert-file": keys.certificate,
            "tls-private-key-file": keys.key,
            "service-account-key-file": keys.certificate,
            "service-account-signing-key-file": keys.key,
            "service-account-issuer": "test",
        }
        started = host.launch(find_server("kube-apiserver"), *(f"--{flag}={value}" for flag, value in server.items()))
        started.wait_until(lambda: self._try("/readyz") == "ok")
        cluster = {"name": "test", "cluster": {"server": self._url, "certificate-authority": str(keys.authority)}}
        config = {"clusters": [cluster], "users": [{"name": "test", "user": {"token": self._token}}]}
        config |= {
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config = f"--kubeconfig={host.write('kubeconfig', json.dumps(config))}"
        flags = [f"--controllers={_CONTROLLERS}", "--leader-elect=false", "--secure-port=0"]
        host.launch(find_server("kube-controller-manager"), self._config, *flags)

    def kubectl(self, *words, text=None):
        command = [find_server("kubectl"), self._config, f"--cache-dir={self._host.folder / 'cache'}", *map(str, words)]
        result = subprocess.run(command, input=text, text=True, capture_output=True)
        assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
        return result.stdout

    def call(self, path, method="GET", body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        request = urllib.request.Request(self._url + path, body and json.dumps(body).encode(), headers, method=method)
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._tls)
        with urllib.request.build_opener(*handlers).open(request, timeout=30) as answer:
            text = answer.read().decode()
        return json.loads(text) if text.startswith("{") else text

    def wait_until(self, condition):
        """The pods are looked after only meanwhile."""
        try:
            return wait_for(lambda: (self._look_after_pods(), condition())[1])
        except AssertionError:
            raise AssertionError("\n\n".join(f"{name}\n{run.output}" for name, run in self.runs.items())) from None

    def first_process(self, name):
        return psutil.Process(self.runs[name].process.pid).children()[0]

    def kill_node(self, name):
        """End a pod's node without a word, and taint it as the node controller would. Returns the node's name."""
        self._ended.add(node := self._nodes[name])
        self.runs[name].kill()
        self.kubectl("taint", "node", node, "node.kubernetes.io/unreachable:NoExecute")
        return node

    def probe(self, name, kind):
        """Whether the pod passes it, as asked from outside the pod."""
        (container,) = self.call(f"/api/v1/namespaces/default/pods/{name}")["spec"]["containers"]
        get = container[kind]["httpGet"]
        (port,) = (port["containerPort"] for port in container["ports"] if port["name"] == get["port"])
        code = "import http.client, sys; c = http.client.HTTPConnection(sys.argv[1]); c.request('GET', sys.argv[2]); "
        code += "sys.exit(c.getresponse().status != 200)"
        command = [*self._network.inside, sys.executable, "-c", code, f"{self._addresses[name]}:{port}", get["path"]]
        return subprocess.run(command, capture_output=True).returncode == 0

    def _try(self, path):
        with suppress(OSError):
            return self.call(path)

    def _look_after_pods(self):
        pods = self.call("/api/v1/namespaces/default/pods")["items"]
        for pod in sorted(pods, key=lambda pod: "etcd" not in pod["metadata"]["name"]):
            name, doomed = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
            path = f"/api/v1/namespaces/default/pods/{name}"
            if not (node := pod["spec"].get("nodeName")):
                if doomed:
                    continue
                node = self._nodes[name] = f"node-{secrets.token_hex(4)}"
                self.call("/api/v1/nodes", "POST", {"metadata": {"name": node}})
                self.call(f"{path}/binding", "POST", {"metadata": {"name": name}, "target": {"name": node}})
                self._start(pod)
                self.call(f"{path}/status", "PATCH", {"status": {"phase": "Running"}})
            elif (code := self.runs[name].process.poll()) is None:
                with suppress(psutil.Error, IndexError):
                    doomed and self.first_process(name).send_signal(signal.SIGTERM)
            elif node not in self._ended:
                self._ended.add(node)
                ended = {"name": pod["spec"]["containers"][0]["name"], "state": {"terminated": {"exitCode": code}}}
                status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [ended]}
                self.call(f"{path}/status", "PATCH", {"status": status})

    def _start(self, pod):
        name, (container,) = pod["metadata"]["name"], pod["spec"]["containers"]
        address = self._addresses[name] = self._network.next_address
        inside = self._network.add_named_host(name, self._hosts_file)
        if pod["spec"].get("automountServiceAccountToken", True):
            inside = ["unshare", "--mount"]
        for service in self.call("/api/v1/namespaces/default/services")["items"]:
            if (selector := service["spec"].get("selector")) and selector.items() <= pod["metadata"]["labels"].items():
                served = service["metadata"]["name"]
                others = re.sub(rf".* {served}\n", "", self._hosts_file.read_text())
                self._hosts_file.write_text(f"{others}{address} {served}\n")

        claims = {
            each["name"]: each.get("persistentVolumeClaim", {}).get("claimName") for each in pod["spec"]["volumes"]
        }
        volumes = {
            mount["mountPath"]: self._host.folder / (claims[mount["name"]] or f"{self._nodes[name]}-{mount['name']}")
            for mount in container["volumeMounts"]
        }
        for volume in volumes.values():
            volume.mkdir(exist_ok=True)
        for volume in pod["spec"]["volumes"]:
            for file, text in self._files_of(volume, pod).items():
                self._host.write(f"{self._nodes[name]}-{volume['name']}/{file}", text)
        env = self._environment(pod, container, address) | ({"TMPDIR": "/tmp"} if "/tmp" in volumes else {})

        def localized(word):
            """This machine has no mount points of those names."""
            if word.startswith((str(TESTS), str(self._host.folder))):  # either may be under /tmp
                return word
            word = re.sub(r"\$\((\w+)\)", lambda reference: env[reference[1]], word)
            return re.sub(rf"(?<![^=])({'|'.join(volumes)})\b", lambda path: str(volumes[path[0]]), word)

        program, *words = map(localized, container["command"] + container.get("args", []))
        program = Path(sys.executable).with_name(program) if program in ("perdure", "python") else find_server(program)
        assert container["securityContext"]["readOnlyRootFilesystem"]
        inside += ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-ec", _ENTER, "sh"]
        env = {variable: localized(value) for variable, value in env.items()}
        # The tests' scripts keep their own files in the working directory.
        writable = " ".join(map(str, [*volumes.values(), self._host.folder]))
        enter_the_mount = ["env", f"--chdir={self._host.folder}"]
        self.runs[name] = self._host.launch(*inside, writable, *enter_the_mount, program, *words, env=env)

    def _files_of(self, volume, pod):
        if "configMap" in volume:
            return self.call(f"/api/v1/namespaces/default/configmaps/{volume['configMap']['name']}")["data"]
        if "projected" in volume:
            token = self.kubectl("create", "token", pod["spec"]["serviceAccountName"])
            return {"token": token.strip(), "ca.crt": self._authority.read_text(), "namespace": "default"}
        return {}

    def _environment(self, pod, container, address):
        labels = {f"metadata.labels['{key}']": value for key, value in pod["metadata"]["labels"].items()}
        annotations = pod["metadata"].get("annotations", {})
        fields = labels | {f"metadata.annotations['{key}']": value for key, value in annotations.items()}
        fields["status.podIP"] = address
        env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(self._port)}
        for source in container.get("envFrom", ()):
            secret = self.call(f"/api/v1/namespaces/default/secrets/{source['secretRef']['name']}")
            env |= {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
        for entry in container.get("env", ()):
            env[entry["name"]] = entry.get("value") or fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
        return env
