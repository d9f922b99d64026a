"""Token ids that a request may hold."""

import numpy as np
import pytest

from coppice import Request, SamplingParams
from coppice.errors import RequestError
from coppice.request import RequestLimits

LIMITS = RequestLimits(vocab_size=96, max_model_len=64, eos_token_ids=())


@pytest.mark.parametrize("token", [-1, 96, 2**32 + 1, -(2**70), 1.5, "7"])
def test_an_id_outside_the_vocabulary_is_named_with_its_field(token):
    requests = {
        "prompt": Request("", [0, token, 95]),
        "stop_token_ids": Request("", [0], SamplingParams(stop_token_ids=(3, token))),
        "logit_bias": Request("", [0], SamplingParams(logit_bias={3: 1, token: 1})),
    }
    for field, request in requests.items():
        with pytest.raises(RequestError, match=f"{field}: holds token id {token!r};"):
            LIMITS.check(request)


def test_a_prompt_that_passes_comes_back_as_an_array():
    assert LIMITS.check(Request("", [0, np.int64(95), 4])).tolist() == [0, 95, 4]
