"""`tilewire run`: a script with no edit, on whatever this machine has."""

import argparse
import sys
from pathlib import Path

from tilewire.run.launch import run_script

_DESCRIPTION = """\
Run a GPU script as it is. `import iris` gives tilewire's interface. On a CPU there are stand-ins for CUDA
devices, streams, events and NCCL. On NVIDIA, AMD's launch options are dropped. With more ranks than cards,
the ranks share them. The exit status is the script's."""

_EXAMPLES = """\
examples:
  tilewire run examples/08_gemm_all_reduce_atomics/benchmark.py -m 256 -n 256 -k 256 --validate
  tilewire run -r 2 --check train.py --steps 3"""


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1; got {text!r}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments."""
    parser.usage = "%(prog)s [-r N] [--mode MODE] [--check] SCRIPT [ARGS...]"
    parser.description, parser.epilog = _DESCRIPTION, _EXAMPLES
    parser.add_argument(
        "-r",
        "--num_ranks",
        "--num-ranks",
        type=_count,
        metavar="N",
        help="start N ranks, as torchrun would; without it the script starts its own",
    )
    parser.add_argument(
        "--mode",
        choices=("auto", "gpu", "split", "cpu"),
        default="auto",
        metavar="MODE",
        help="gpu, split or cpu, whatever the script asks for; by default cpu only if there is no GPU",
    )
    parser.add_argument("--check", action="store_true", help="look for races, on the CPU")
    parser.add_argument(
        "script",
        nargs=argparse.PARSER,
        metavar="SCRIPT",
        help="a Python file; all after it are its arguments",
    )


def run(args: argparse.Namespace) -> int:
    """Run the script, and return its exit status."""
    script, *arguments = args.script[args.script[0] == "--" :]
    return run_script(
        Path(script),
        arguments,
        ranks=args.num_ranks,
        mode=args.mode,
        check=args.check,
        announce=lambda text: print(f"tilewire run: {text}", file=sys.stderr, flush=True),
    )
