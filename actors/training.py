"""Data-parallel training on Ray Train: each worker has the whole drafter, and a part of every batch."""

import logging
import os
import tempfile
from typing import Any

import ray

from coppice.devices import choose_device
from coppice.errors import ConfigError
from coppice.models.shards import Ranks
from coppice.train.run import Job, optimise


def _work(values: dict[str, Any]) -> None:
    from ray.train import get_context

    os.chdir(values["folder"])  # the settings' paths may be relative to it
    logging.basicConfig(format="%(message)s")
    logging.getLogger("coppice").setLevel(logging.INFO)
    optimise(ray.get(values["job"]), Ranks(get_context().get_world_rank(), get_context().get_world_size()))


def optimise_on_workers(job: Job) -> None:
    try:
        from ray.train import RunConfig, ScalingConfig, WorkerGroupError
        from ray.train.torch import TorchTrainer
    except ImportError:
        raise ConfigError("workers is above 1, which needs Ray Train; run `pip install 'ray[train]'`") from None
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"  # it is for clouds, and logs an error as it starts
    workers = job.config.workers
    on_gpu = choose_device(job.pair.config).type == "cuda"
    scaling = ScalingConfig(num_workers=workers, use_gpu=on_gpu, resources_per_worker={"CPU": 0.1, "GPU": int(on_gpu)})
    with tempfile.TemporaryDirectory() as folder:  # the job keeps its own checkpoints
        trainer = TorchTrainer(
            _work,
            train_loop_config={"job": ray.put(job), "folder": os.getcwd()},
            scaling_config=scaling,
            run_config=RunConfig(storage_path=folder),
        )
        try:
            trainer.fit()
        except SystemExit:  # how Ray Train's own handler of Ctrl-C ends, with a status of 0 or 1
            raise KeyboardInterrupt from None
        except WorkerGroupError as error:
            for failure in error.worker_failures.values():
                if isinstance(failure, ConfigError):
                    raise failure from None
            raise
