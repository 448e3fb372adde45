"""The command line of a benchmark that runs in parts."""

import argparse
import json
import sys
from pathlib import Path

import torch

import tilewire as tw
from tilewire.bench.driver import compare


def require_a_gpu():
    if not torch.cuda.is_available():
        sys.exit(f"{sys.argv[0]} needs an NVIDIA GPU, and torch {torch.__version__} sees none")


def measured(world, options, **about):
    about["speeds"] = vars(world._launcher.speeds)
    return [result | about for result in compare(world, options)]


def run_parts(description, parts, print_tables):
    """Each part is a list of what to spawn: a function that gives results, its ranks and their settings."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all, unless results are loaded")
    parser.add_argument("--save", type=Path, help="write every result here, as it comes")
    parser.add_argument("--load", type=Path, nargs="+", default=[], help="results that were saved earlier")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}; use {', '.join(parts)}")
    results = [result for path in args.load for result in json.loads(path.read_bytes())]
    for part in args.parts or ([] if args.load else parts):
        require_a_gpu()
        for function, ranks, settings in parts[part]:
            results += tw.spawn(function, ranks, **{"compile_ahead": False} | settings)[0]
            if args.save:
                args.save.write_text(json.dumps(results))
    print_tables(results)
    wrong = [result for result in results if result.get("success") is False]
    for result in wrong:
        print("wrong result:", result)
    return int(bool(wrong))
