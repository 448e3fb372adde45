"""One suite for every mode: `pytest --mode=cpu|split|gpu`."""

import os

import pytest
import torch

from tilewire.runtime.bootstrap.spawn import Ranks, modules_to_preload
from tilewire.runtime.settings import make_settings

# Small enough that the tests' larger tensors go through in pieces.
TEST_WORLD = {"heap_size": 16 << 20, "workspace_size": 1 << 20, "timeout": 60, "compile_ahead": False}


def pytest_addoption(parser):
    parser.addoption("--mode", default="cpu", choices=["cpu", "split", "gpu"], help="where ranks run")


def pytest_configure(config):
    os.environ["USE_HUB_KERNELS"] = "NO"  # which transformers would download for a model on a GPU
    if hasattr(config, "workerinput"):  # the workers fill the cores, so more threads would only spin
        torch.set_num_threads(1)


def world_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return (parameters["size"], parameters["link"]) if {"size", "link"} <= parameters.keys() else (0, "")


def group_of(item):
    """A worker takes a whole file, whose tests share their jobs; or all tests of one target's kernels."""
    arch = item.callspec.params.get("arch", "") if hasattr(item, "callspec") else ""
    return item.module.__name__ + (arch if item.get_closest_marker("other_targets") else "")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    on_gpu = config.getoption("--mode") != "cpu"
    if on_gpu:  # they test the interpreter, and run with --mode=cpu
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cpu")])
        items[:] = [item for item in items if not item.get_closest_marker("cpu")]
    items.sort(key=world_of)  # so that each set of ranks starts once
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if item.get_closest_marker("gpu") and not on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU: run with --mode=split or --mode=gpu"))


@pytest.fixture(scope="session", autouse=True)
def private_tuning_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWIRE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def ranks_start_with_dynamo_imported(mode):
    """torch imports it on the way to many things, which would take two seconds in each new rank."""
    with pytest.MonkeyPatch.context() as patch:
        if mode == "cpu":
            preloaded = [*modules_to_preload(mode), "torch._dynamo"]
            patch.setattr("tilewire.runtime.bootstrap.spawn.modules_to_preload", lambda mode: preloaded)
        yield


@pytest.fixture(scope="session")
def mode(request):
    return request.config.getoption("--mode")


@pytest.fixture(scope="session")
def ranks(mode, worker_id):
    """`ranks(4, link="host").run(fn, *args)` runs `fn(world, *args)` on ranks that are kept between tests."""
    kept = {}
    # A GPU has hardware queues for a few dozen worlds at most, which all workers share.
    most = 4 if mode == "cpu" or worker_id == "master" else 1

    def get(size, **options):
        settings = make_settings(**{"mode": mode, **TEST_WORLD, **options})
        key = (size, settings)
        running = kept.pop(key, None)
        while len(kept) >= most:
            kept.pop(next(iter(kept))).close()
        kept[key] = running if running and running.alive else Ranks(size, settings)
        return kept[key]

    yield get
    for running in kept.values():
        running.close()
