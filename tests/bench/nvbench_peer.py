"""Times the workloads with nvbench, which wants a process to itself. Arguments are nvbench's own."""

import sys

import torch
from cuda import bench
from workloads import workloads


def register(workload):
    def measure(state):
        def launch(context):
            with torch.cuda.stream(torch.cuda.ExternalStream(context.get_stream().addressof())):
                workload.call()

        state.exec(launch, batched=False)

    workload.call()
    bench.register(measure).set_name(workload.name)


if __name__ == "__main__":
    for each in workloads():
        register(each)
    torch.cuda.synchronize()
    bench.run_all_benchmarks(sys.argv)
