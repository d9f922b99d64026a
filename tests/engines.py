"""Running requests through an engine."""


def deltas_of(engine, *requests):
    got = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.busy:
        for delta in engine.step():
            got[delta.request_id].append(delta)
    return list(got.values())


def tokens_of(deltas):
    return [token for delta in deltas for token in delta.token_ids]
