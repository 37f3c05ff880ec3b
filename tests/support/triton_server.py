"""Runs a bundle's serve.sh on the real tritonserver of NVIDIA's wheel nvidia-pytriton, on loopback."""

import contextlib
import fcntl
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

# This server's Python backend garbles tensors under NumPy 2, so it gets an environment of its own.
PACKAGES = ("nvidia-pytriton==0.7.0", "numpy==1.26.4")
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
ENVIRONMENT = Path(__file__).parents[2] / "build" / f"triton-{PYTHON}"
SITE_PACKAGES = ENVIRONMENT / f"lib/python{PYTHON}/site-packages"
SERVER = SITE_PACKAGES / "pytriton/tritonserver"
LOOPBACK = "127.0.0.1"
HAS_WHEELS = platform.machine() == "x86_64" and sys.version_info < (3, 13)
_START_SECONDS = 120


def install():
    """Makes the server's environment, once. Behind its own two packages it sees those of this Python."""
    ENVIRONMENT.mkdir(parents=True, exist_ok=True)
    link = SITE_PACKAGES / "parent.pth"
    with open(ENVIRONMENT / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not link.exists():
            venv.create(ENVIRONMENT, symlinks=True)
            pip = [sys.executable, "-m", "pip", "--python", ENVIRONMENT / "bin/python"]
            subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-compile", *PACKAGES], check=True)
            shutil.copy(
                SERVER / f"python_backend_stubs/{PYTHON}/triton_python_backend_stub", SERVER / "backends/python"
            )
        link.write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")


@dataclass
class Server:
    ports: dict[str, int]
    log: Path
    process: subprocess.Popen

    def address(self, protocol):
        return f"{LOOPBACK}:{self.ports[protocol]}"

    def client(self):
        return triton.InferenceServerClient(self.address("grpc"))

    def counts(self, model):
        """Returns how many requests a model has answered, and in how many batches."""
        with self.client() as client:
            [statistics] = client.get_inference_statistics(model).model_stats
        return np.array([statistics.inference_count, statistics.execution_count])


@contextlib.contextmanager
def serve(repository, log, *flags):
    """Yields a `Server` once it has loaded the repository's models, or failed to."""
    install()
    ports = _free_ports(["http", "grpc", "metrics"])
    environment = os.environ | {
        "PATH": os.pathsep.join([str(ENVIRONMENT / "bin"), str(SERVER / "bin"), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{SITE_PACKAGES / 'nvidia_pytriton.libs'}",
    }
    command = [repository / "serve.sh", f"--backend-directory={SERVER / 'backends'}", *flags]
    command += [f"--{protocol}-port={port}" for protocol, port in ports.items()]
    with open(log, "w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        server = Server(ports, log, process)
        _wait_until_started(server)
        yield server
    finally:
        process.terminate()  # so that it removes its shared memory
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def detect(client, model, *images, **parameters):
    """Sends one request, and returns its outputs without their batch axis."""
    request = triton.InferInput("image", [len(images), len(images[0])], "UINT8")
    request.set_data_from_numpy(np.stack([np.frombuffer(image, np.uint8) for image in images]))
    reply = client.infer(model, [request], parameters=parameters, client_timeout=_START_SECONDS)
    return {output.name: reply.as_numpy(output.name)[0] for output in reply.get_response().outputs}


def _free_ports(names):
    with contextlib.ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for name in names}


def _wait_until_started(server):
    deadline = time.monotonic() + _START_SECONDS
    while "Started Metrics Service" not in server.log.read_text(errors="replace"):  # the last of the three
        if server.process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"tritonserver did not start:\n{server.log.read_text(errors='replace')}")
        time.sleep(0.1)
