"""A prompt's own log-probabilities are transformers', however it is cut or cached."""

import pytest

from coppice import Request, RequestError, SamplingParams
from tests.checkpoints import greedy, random_prompt
from tests.engines import deltas_of
from tests.scores import transformers_scores


@pytest.mark.parametrize(("family", "chunk"), [("hybrid", 50), ("llama", 512)])
def test_cold_and_cached_beside_a_request_that_asks_for_none(tiny, family, chunk):
    model = tiny(family)
    engine = model.engine(max_num_batched_tokens=chunk)
    sampling = SamplingParams(max_tokens=3, logprobs=2)
    asking = [Request(str(n), random_prompt(n), sampling, score_prompt=True) for n in (150, 1, 2, 65)]
    for _ in range(2):
        plain, *answers = deltas_of(engine, Request("plain", random_prompt(9), sampling), *asking)
        assert all(delta.prompt_logprobs is None for delta in plain)
        for request, (first, *rest) in zip(asking, answers, strict=True):
            chosen, likeliest = transformers_scores(model.oracle, request.prompt_token_ids)
            assert [row.chosen for row in first.prompt_logprobs] == pytest.approx(chosen, abs=2e-3)
            assert [[token for token, _ in row.top] for row in first.prompt_logprobs] == likeliest
            assert all(delta.prompt_logprobs is None for delta in rest)
            output = [token for delta in (first, *rest) for token in delta.token_ids]
            assert output == greedy(model.oracle, request.prompt_token_ids, 3)
    with pytest.raises(RequestError, match="score_prompt: needs logprobs"):
        engine.add(Request("a", [1], score_prompt=True))
