"""Runs a test function on real gloo processes."""

import datetime
import gc
import inspect
import multiprocessing.connection
import runpy
import tempfile
import traceback
from pathlib import Path

import gpu_packages
import torch
import torch.distributed as dist

TIMEOUT = datetime.timedelta(minutes=5)


def fork_server():
    """The multiprocessing context whose processes start with the slow imports done. Each calls `prepare_fork` first."""
    context = multiprocessing.get_context("forkserver")
    trainer = "megafp4.train.config" if gpu_packages.INSTALLED else "megafp4.train.loop"
    context.set_forkserver_preload(["pytest", trainer])
    return context


def prepare_fork():
    # A garbage collection would touch every inherited object, and so copy most of the server's memory.
    gc.freeze()
    gpu_packages.hide()
    torch.set_num_threads(1)


def _rank_main(rank, world_size, folder, source, name, args):
    prepare_fork()
    try:
        function = runpy.run_path(source)[name]
        dist.init_process_group(
            "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size, timeout=TIMEOUT
        )
        torch.save(function(*args), Path(folder, f"{rank}.pt"))
        dist.barrier()
        dist.destroy_process_group()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        raise


def run_ranks(world_size, function, *args):
    """Call a module-level `function(*args)` on each rank of a new process group. Returns each rank's result."""
    context = fork_server()
    with tempfile.TemporaryDirectory() as folder:
        job = (world_size, folder, inspect.getsourcefile(function), function.__name__, args)
        processes = [context.Process(target=_rank_main, args=(rank, *job)) for rank in range(world_size)]
        for process in processes:
            process.start()
        try:
            while running := [process.sentinel for process in processes if process.is_alive()]:
                multiprocessing.connection.wait(running)
                if any(process.exitcode for process in processes):
                    break
        finally:
            for process in processes:
                process.kill()
                process.join()
        errors = [f"rank {path.stem}: {path.read_text()}" for path in sorted(Path(folder).glob("*.error"))]
        assert not any(process.exitcode for process in processes), "\n".join(errors) or "a rank crashed"
        return [torch.load(Path(folder, f"{rank}.pt"), weights_only=False) for rank in range(world_size)]
