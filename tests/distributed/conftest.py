"""Gloo ranks that start once. A test hands them a function of its module, which each of them runs."""

import multiprocessing
import os
import sys
import traceback
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

TIMEOUT_S = 60
PRELOADED = ["attnhub.distributed", "attnhub.routing.router", "pytest", "transformers.models.llama.modeling_llama"]


def serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT_S)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=size, timeout=timeout)
    while True:
        function, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            pipe.send((function(*arguments), None))
        except BaseException:  # pytest's failures are not Exceptions
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))


class Pool:
    def __init__(self, size, folders):
        self.size, self.folders, self.members = size, folders, []

    def start(self):
        context, store = multiprocessing.get_context("forkserver"), self.folders.mktemp("ranks") / "store"
        context.set_forkserver_preload(PRELOADED)
        for rank in range(self.size):
            near, far = context.Pipe()
            process = context.Process(target=serve, args=(rank, self.size, store, far), daemon=True)
            with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # for the fork server and its imports too
                process.start()
            self.members.append((process, near))

    def stop(self):
        for process, _ in self.members:
            process.kill()
            process.join()
        self.members = []

    def run(self, function, *arguments):
        """What each rank returns. After a failure the next test gets new ranks, since these may be out of step."""
        if not self.members:
            self.start()
        for _, pipe in self.members:
            pipe.send((function, arguments))
        results = []
        for rank, (_, pipe) in enumerate(self.members):
            result, failure = pipe.recv() if pipe.poll(2 * TIMEOUT_S) else (None, f"rank {rank} hangs")
            if failure:
                self.stop()
                pytest.fail(failure, pytrace=False)
            results.append(result)
        return results


@pytest.fixture(scope="package")
def pools(tmp_path_factory):
    by_size = {size: Pool(size, tmp_path_factory) for size in (2, 4)}
    yield by_size
    for pool in by_size.values():
        pool.stop()


@pytest.fixture(params=[2, 4], ids="{}-ranks".format)
def ranks(request, pools):
    return pools[request.param]
