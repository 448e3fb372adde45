"""`tilewire tune`: its arguments, and what it prints."""

import argparse

from tilewire.bench import WORKLOADS, configurations, is_main_process
from tilewire.cli.run_options import add_options, given_options, warn_if_slow

_OPTIONS = (
    "m",
    "n",
    "k",
    "size",
    "datatype",
    "input_memory",
    "output_memory",
    "num_ranks",
    "mode",
    "link",
    "sms_per_rank",
)

_DESCRIPTION = """\
Measure an operation's algorithms on this machine, and keep the fastest for algorithm="auto".

A winner serves calls with the same shapes, type and options, in ordinary and symmetric memory
alike: tuning with another --input_memory or --output_memory replaces it. To tune exactly the
call that a model makes, with its bias or its batch dimensions, use tw.tune."""

_EXAMPLES = """\
examples:
  tilewire tune gemm-all-reduce -m 4096 -n 8192 -k 28672 -r 8
  tilewire tune all-reduce --size 16KiB:16MiB -r 4
  torchrun --nproc-per-node 8 -m tilewire tune all-gather-gemm"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.description, parser.epilog = "%(prog)s WORKLOAD [options]", _DESCRIPTION, _EXAMPLES
    parser.add_argument("workload", choices=WORKLOADS, metavar="WORKLOAD", help="as for tilewire bench")
    add_options(parser, _OPTIONS)


def run(args: argparse.Namespace) -> int:
    todo = configurations(args.workload, given_options(args), _OPTIONS)

    from tilewire.bench import tune_all  # it loads torch, which bad input should not wait for
    from tilewire.runtime import cache_path

    warn_if_slow(todo)
    tuned = tune_all(todo)
    if not is_main_process():
        return 0
    for call, candidates in tuned:
        print(call)
        for place, candidate in enumerate(candidates):
            config = "".join(f" {name}={value}" for name, value in candidate["config"].items())
            kept = "  (kept)" if place == 0 else ""
            print(f"  {candidate['ms']:10.4f} ms  {candidate['algorithm']}{config}{kept}")
    print(f"saved in {cache_path()}")
    return 0
