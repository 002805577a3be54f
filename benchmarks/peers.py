"""Each peer in an environment of its own. They borrow this one's torch, so that all run the same build."""

import subprocess
import sysconfig
import venv
from pathlib import Path

FOLDER = Path(__file__).parents[1] / ".peers"
REQUIREMENTS = {
    "nvrx": ["nvidia-resiliency-ext==0.4.1"],
    "torchft": ["torchft==0.2.0", "opentelemetry-sdk==1.39.*", "opentelemetry-exporter-otlp-proto-http==1.39.*"],
    "dlrover": ["dlrover[k8s]==0.6.1"],
}


def program(peer: str, name: str) -> Path:
    """The first call installs the peer."""
    home, wanted = FOLDER / peer, "\n".join(REQUIREMENTS[peer])
    installed = home / "installed"
    if not installed.exists() or installed.read_text() != wanted:
        venv.create(home, clear=True, with_pip=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
        (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
        pip = [home / "bin" / "pip", "install", "--quiet", "--no-warn-conflicts"]  # with what it borrows and never uses
        subprocess.run([*pip, *REQUIREMENTS[peer]], check=True)
        installed.write_text(wanted)
    return home / "bin" / name
