"""Several ranks on one GPU, which Ray is told is several. They take turns on it, so this says nothing about speed.

    python -m scripts.trials.one_card --tensor-parallel-size 2 ...    is `coppice serve` with those flags

Each of Ray's workers imports this file, so what is slow to import waits until it is used.
"""

import argparse
import os
import sys
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

from serve_app.cluster.private_ray import started_ray


def pose_as_a_host() -> None:
    """NCCL refuses two ranks on one GPU unless it takes them for two hosts."""
    os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_IB_DISABLE="1", NCCL_NET="Socket", NCCL_NET_PLUGIN="none")


def ray_on_one_card(ranks: int, **options: Any) -> AbstractContextManager[Any]:
    """A private Ray that counts a GPU for each rank, and shows all its workers the first real one."""
    import torch

    torch.cuda.is_available()  # CUDA reads the variable here, before it is taken away
    card = os.environ.pop("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # Ray would count no more than this names
    os.environ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
    runtime_env = {
        "env_vars": {"CUDA_VISIBLE_DEVICES": card},
        "worker_process_setup_hook": "scripts.trials.one_card.pose_as_a_host",
    }
    return started_ray(num_gpus=ranks, runtime_env=runtime_env, **options)


def main() -> int:
    from coppice import cli
    from serve_app import launch

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tensor-parallel-size", type=int, required=True)
    ranks = parser.parse_known_args()[0].tensor_parallel_size
    sizes = launch.gpu_sizes()[:1] * ranks
    with patch.multiple(launch, started_ray=partial(ray_on_one_card, ranks), gpu_sizes=lambda: sizes):
        return cli.main(["serve", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
