"""xllm over HTTP beside llama.cpp, on the same GGUF file."""

import argparse

from harness import print_header
from peers import Peers
from race import OVER_HTTP, over_http, print_leads, print_seconds
from workloads import workloads


def main() -> None:
    alone = [name for name, workload in workloads(0).items() if workload.clients == 1]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="such as llama-quantize writes")
    parser.add_argument("--peer", metavar="PYTHON", help="a Python that has llama-cpp-python")
    parser.add_argument("--seed", type=int, default=0, help="random seed of the prompts")
    parser.add_argument("--workloads", nargs="+", choices=alone, default=["single", "prefill"])
    arguments = parser.parse_args()

    names = arguments.workloads
    chosen = {name: workloads(arguments.seed)[name] for name in names}
    print_header("seconds", *names)
    ours = over_http(arguments.file, None, chosen)
    print_seconds(OVER_HTTP, ours, names)

    if arguments.peer:
        theirs = Peers(arguments.peer, arguments.file).time_all("llama.cpp", chosen)
        print_seconds("llama.cpp", theirs, names)
        print_leads(ours, {"llama.cpp": theirs})


if __name__ == "__main__":
    main()
