"""What both twins of `add_copy_path` share: the prior of a copied token, and the tables that its path is put in."""

import math

import torch.nn.functional as F

from .layouts import Choices

# Before any tries, a run this long is given half of the chance that the drafter denies it. Those odds go with the
# square of the run, since a match of a token or two says next to nothing.
EVEN_RUN = 8
PRIOR_TRIES = 8  # what that belief weighs
LEAST_CHANCE = 1e-4  # of a copied token, and of all others together
NO_CHILD = (-math.inf, 0, -1)  # an impossible leaf: its score, its token and its state


def with_room(choices: Choices, depths: int) -> Choices:
    """With one more child for each state, and `depths` - 1 more states. All that is new is NO_CHILD."""
    room = (0, 1, 0, depths - 1)
    return Choices(*(F.pad(table, room, value=fill) for table, fill in zip(choices, NO_CHILD, strict=True)))
