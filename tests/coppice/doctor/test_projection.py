"""The projection counts what each kind of model and drafter reads."""

import pytest

from coppice.doctor.projection import A6000, HOST_MEMORY, bytes_read, on_meta, project, project_prefill
from coppice.pair import resolve


@pytest.mark.parametrize(("family", "speculation"), [("hybrid", "tree"), ("kimi", "tree"), ("next-hybrid", "copy")])
def test_more_work_takes_longer(tiny, family, speculation):
    workers = on_meta(resolve(tiny(family).config(speculation=speculation, tensor_parallel_size=2)))
    few, many = (
        project(workers, A6000, HOST_MEMORY, 16, context, streams) for context, streams in ((64, 1), (512, 999))
    )
    assert ("drafting" in few) == (speculation == "tree")
    assert all(0 < few[part] < many[part] for part in few.keys() - {"other kernels"})
    assert project_prefill(workers, A6000, None, 500) < project_prefill(workers, A6000, HOST_MEMORY, 500)


def test_a_round_reads_each_matrix_once(hybrid):
    workers = on_meta(resolve(hybrid.config()))
    model = workers.target.model
    matrices = [weight for name, weight in model.stack.named_parameters() if weight.dim() == 2 and "conv" not in name]
    wanted = sum(weight.nbytes for weight in (*matrices, *model.vocabulary.head.parameters()))
    assert bytes_read(workers, 16, 64)["products"] == wanted
