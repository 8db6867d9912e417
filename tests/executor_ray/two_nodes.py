"""Runs commands on a Ray cluster of two nodes, one of which is killed as soon as a job says that it is running there.

Each argument is a command as a JSON list. Then a judge grades the folder `kernels`. test_cluster.py starts this in
namespaces of its own.
"""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from ray.cluster_utils import Cluster

from opbench.cli.main import main
from opbench_evaluation import Judge

KERNELS = list(Path("kernels").glob("*.py"))
QUICK = {"repeat": 2, "cache": "warm", "hazards": False, "peak_flops": 100, "peak_bw": 4000}
NODE = {"num_cpus": 1, "object_store_memory": 80 * 2**20}
QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


def kill_when_asked(cluster, node):
    while not Path("the victim has a job").exists():
        time.sleep(0.05)
    cluster.remove_node(node, allow_graceful=False)


def exit_code(command):
    try:
        main(command)
    except SystemExit as ended:
        return ended.code


links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
if [link["ifname"] for link in links if link] != ["lo"]:
    sys.exit("Ray is started only where there is no network but loopback")
head = {**NODE, "include_dashboard": False, "_system_config": QUICK_TO_NOTICE}
cluster = Cluster(initialize_head=True, head_node_args=head)
victim = cluster.add_node(**NODE, env_vars={"VICTIM": os.getcwd()})
os.environ["RAY_ADDRESS"] = cluster.address
threading.Thread(target=kill_when_asked, args=(cluster, victim), daemon=True).start()
Path("codes.json").write_text(json.dumps([exit_code(json.loads(each)) for each in sys.argv[1:]]))
with Judge(executor="ray", device="cpu", plugin="ops.py", keys=QUICK, held_out=False, out="judged") as judge:
    futures = {path.stem: judge.submit(path.stem.replace("__", "::"), path.read_text()) for path in KERNELS}
Path("verdicts.json").write_text(json.dumps({name: future.result().status for name, future in futures.items()}))
sys.stdout.flush()
os._exit(0)  # The cluster ends with the namespace of this process.
