"""`tilewire tune`: measure an operation's candidates here, and keep the winner for `algorithm="auto"`."""

import argparse

from tilewire.bench._catalog import WORKLOADS, configurations
from tilewire.cli.bench import add_options

_OPTIONS = ("m", "n", "k", "size", "datatype", "input_memory", "output_memory", "num_ranks", "mode", "link")

_EXAMPLES = """\
A winner serves calls with the same shapes, type and options. To tune exactly the call that a model makes,
with its bias or its batch dimensions, use tw.tune.

examples:
  tilewire tune gemm-all-reduce -m 4096 -n 8192 -k 28672 -r 8
  tilewire tune all-reduce --size 16KiB:16MiB -r 4"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.description, parser.epilog = "%(prog)s WORKLOAD [options]", __doc__, _EXAMPLES
    parser.add_argument("workload", choices=WORKLOADS, metavar="WORKLOAD", help="as for tilewire bench")
    add_options(parser, _OPTIONS)


def run(args: argparse.Namespace) -> int:
    given = {name: getattr(args, name) for name in _OPTIONS if getattr(args, name) is not None}
    todo = configurations(args.workload, given)

    from tilewire.bench._tuning import tune_all  # it loads torch, which bad input should not wait for
    from tilewire.runtime._tuning_cache import cache_path

    for call, candidates in tune_all(todo):
        print(call)
        for place, candidate in enumerate(candidates):
            config = "".join(f" {name}={value}" for name, value in candidate["config"].items())
            print(
                f"  {candidate['ms']:10.4f} ms  {candidate['algorithm']}{config}{'  (kept)' * (place == 0)}"
            )
    print(f"saved in {cache_path()}")
    return 0
