"""A link between ranks that loses data."""

from coppice.models.shards import Ranks


class Lossy(Ranks):
    def sum(self, x):
        super().sum(x)[-1] = -1
        return x
