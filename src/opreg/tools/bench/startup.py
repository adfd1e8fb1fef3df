"""Time `import opreg; opreg.enable()` and each op's first call. Run as a file, in a new process."""

import json
import sys
import time

import torch


def main(device: str) -> None:
    started = time.perf_counter()
    import opreg

    opreg.enable()
    seconds = {"import and enable": time.perf_counter() - started}

    from opreg.runtime.samples import all_workloads
    from opreg.tools.bench.peers import PEERS

    for name, workloads in all_workloads().items():
        args = workloads.small[0].arguments(device)
        with PEERS["opreg"](workloads.small[0]) as function:
            started = time.perf_counter()
            function(*args)
            torch.get_device_module(device).synchronize()
            seconds[f"first {name}"] = time.perf_counter() - started
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1])
