"""A Dask cluster on the loopback address, and workers that die on cue."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil

LOOPBACK = "127.0.0.1"
# Python runs this as it starts, in each process that has its folder in PYTHONPATH. It kills a worker that opens an
# image called "poison", and the first worker to reach its fourth task after the file "kill" has appeared.
_SITE_CUSTOMIZE = """
import os, signal, sys

CUE = os.path.join(os.path.dirname(__file__), "kill")
tasks = 0

def die_on_cue(event, arguments):
    global tasks
    if event == "pickle.find_class" and arguments[1] == "WorkerTask":
        tasks = tasks + 1 if os.path.exists(CUE) else 0
        if tasks >= 4:
            try:
                os.remove(CUE)
            except FileNotFoundError:  # another worker has taken it
                return
            os.kill(os.getpid(), signal.SIGKILL)
    if event == "open" and os.path.basename(str(arguments[0])).startswith("poison"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die_on_cue)
"""


def mortal_environment(folder):
    """Returns the variables under which workers die on cue. Touch `folder / "kill"` for one death."""
    (folder / "sitecustomize.py").write_text(_SITE_CUSTOMIZE)
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def listening_addresses(process_id):
    process = psutil.Process(process_id)
    family = [process, *process.children(recursive=True)]
    return {end.laddr.ip for one in family for end in one.net_connections() if end.status == psutil.CONN_LISTEN}


class Cluster(contextlib.AbstractContextManager):
    """A scheduler, and the workers that are added to it. Their working folder is `folder`."""

    def __init__(self, folder, **environment):
        self.folder = folder
        self.processes = []
        self._environment = os.environ | mortal_environment(folder) | environment
        file = folder / "scheduler.json"
        self._start("dask_scheduler", "--port", 0, "--scheduler-file", file)
        try:
            wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        except BaseException:
            self.__exit__()
            raise
        self.address = json.loads(file.read_text())["address"]

    def add_worker(self, restarts=False):
        """Returns a new worker's process, once it has joined."""
        log = self.folder / "log"
        joined = log.read_text().count("Registered to:")
        nanny = "--nanny" if restarts else "--no-nanny"
        worker = self._start("dask_worker", self.address, "--nthreads", 1, nanny, "--local-directory", self.folder)
        wait_until(lambda: log.read_text().count("Registered to:") > joined)
        return worker

    def __exit__(self, *error):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _start(self, program, *flags):
        # Dask listens on every address unless it is given a host. So does its HTTP server, even with no dashboard.
        flags += "--host", LOOPBACK, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"
        command = [sys.executable, "-m", f"distributed.cli.{program}", *map(str, flags)]
        with open(self.folder / "log", "a") as log:
            process = subprocess.Popen(
                command, cwd=self.folder, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )
        self.processes.append(process)
        return process
