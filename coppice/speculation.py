"""What a round verifies, resolved once from the settings and the drafter."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from .config import MOST_NODES, EngineConfig, ServerConfig
from .models.drafter_spec import DrafterSpec, HeadSpec, obstacle_to_a_head, own_head
from .models.spec import TargetSpec

LISTED_CHILDREN = 32  # of each node, by a Weaver head, or by a drafter that an MTP head helps
_LONGEST_COPY = 31  # with the root, a path fills a tile of 32 rows
_TREE_SIZES = (1, 4, 8, 16, 24, 32, 48, 64, 128)  # on a slow link between ranks, every node has a cost


class Method(NamedTuple):
    """What a value of the `speculation` setting means."""

    auto_nodes: tuple[int, ...]  # the tree sizes that `tree_nodes: auto` picks from
    dflash: bool = False  # drafts come from a drafter with a checkpoint of its own
    mtp: bool = False  # or from the target's own MTP head
    mtp_helps: bool = False  # that head drafts the first depths together with a DFlash drafter
    copies_alone: bool = False  # or only from the request's own text
    branches: bool = False  # a node may have several children

    @property
    def runs_mtp(self) -> bool:
        return self.mtp or self.mtp_helps

    @property
    def drafts(self) -> bool:
        return self.dflash or self.mtp or self.copies_alone


_METHODS = {
    "off": Method((1,)),
    "chain": Method((MOST_NODES,), dflash=True),
    "tree": Method(_TREE_SIZES, dflash=True, branches=True),
    "mtp": Method((1, 2, 4, 6, 8, 16, 24, 32, 48), mtp=True, branches=True),
    "both": Method(_TREE_SIZES, dflash=True, mtp_helps=True, branches=True),
    "copy": Method((1, 4, 8, 16, 32), copies_alone=True),
}


def method_of(config: EngineConfig) -> Method:
    return _METHODS[config.speculation]


@dataclass(frozen=True)
class Speculation:
    method: Method
    tree_sizes: tuple[int, ...] = (1,)  # those that a round may have, rising
    deepest: int = 0  # the greatest depth of a node
    copies: bool = False  # trees get a branch from the request's own text
    learned_head: HeadSpec | None = None  # the head that is learnt while serving

    def path_width(self, nodes: int) -> int:
        """The most tokens that a round of this size can give a sequence."""
        return min(nodes, self.deepest + 1)


def full_tree_nodes(children: int, depths: int) -> int:
    return sum(children**depth for depth in range(depths + 1))


def _most_nodes(method: Method, drafter: DrafterSpec, head: HeadSpec | None) -> int:
    """The builder needs a path for each node from whichever sources are in use, and a block of two has few."""
    children, depths = drafter.draft_vocab_size, drafter.depths
    if head:
        children = min(children, head.candidates)
    if drafter.weaver:
        children, depths = min(children, drafter.weaver.candidates), min(depths, drafter.weaver.depths)
    if drafter.weaver or method.mtp_helps:
        children = min(children, LISTED_CHILDREN)
    return full_tree_nodes(children, depths)


def resolve_speculation(config: EngineConfig, drafter: DrafterSpec | None) -> Speculation:
    method = method_of(config)
    if drafter is None:
        return Speculation(method)
    sizes = (config.tree_nodes,) if isinstance(config.tree_nodes, int) else method.auto_nodes
    # Unless the setting says, a size that is fixed keeps the drafter's own tree.
    copies = method.copies_alone or (len(sizes) > 1 if config.copy_drafts is None else config.copy_drafts)
    # A copy may run past the drafter's block, unless it must be the drafter's one chain.
    deepest = max(drafter.depths, _LONGEST_COPY) if copies and method.branches else drafter.depths
    learned_head = _learned_head(config, drafter)
    most_nodes = _most_nodes(method, drafter, drafter.head or learned_head) if method.branches else deepest + 1
    sizes = tuple(sorted({min(nodes, most_nodes) for nodes in sizes}))
    return Speculation(method, sizes, deepest, copies, learned_head)


def copies_spec(target: TargetSpec) -> DrafterSpec:
    """A drafter with no layers and no taps."""
    stack = replace(target.stack, layers=(), delta=None, experts=None)
    return DrafterSpec(stack, (), None, _LONGEST_COPY, 0, stack.vocab_size, from_anchor=True)


def obstacle_to_learning(config: EngineConfig, drafter: DrafterSpec | None) -> str | None:
    if config.learn is False:
        return "learn is false (to serve a learnt head as it is, give its folder as drafter)"
    if drafter is None or not (method_of(config).dflash and method_of(config).branches):
        return f"speculation is {config.speculation} and not tree"
    return obstacle_to_a_head(drafter)


def _learned_head(config: EngineConfig, drafter: DrafterSpec) -> HeadSpec | None:
    if obstacle_to_learning(config, drafter):
        return None
    # An exact drafter would need a second, unpacked copy of the target's head, for which there may be no room.
    has_head = drafter.head or drafter.weaver
    by_default = isinstance(config, ServerConfig) and not has_head and config.drafter_quantization != "none"
    if not (config.learn or config.learned_dir or by_default):
        return None
    new = own_head()
    return drafter.head or replace(new, candidates=min(new.candidates, drafter.draft_vocab_size))
