"""Running a function on chosen nodes of the cluster, to see what only they can see."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from coppice.errors import ConfigError

HEAD = "node:__internal_head__"  # a resource that only the head has
T = TypeVar("T")


class Node(NamedTuple):
    address: str
    id: str
    gpus: int
    is_head: bool


def live_nodes() -> list[Node]:
    """In the order of their addresses."""
    import ray

    return sorted(
        Node(node["NodeManagerAddress"], node["NodeID"], int(resources.get("GPU", 0)), HEAD in resources)
        for node in ray.nodes()
        if node["Alive"] and (resources := node["Resources"])
    )


def on_nodes(nodes: Sequence[Node], function: Callable[..., T], *arguments: Any) -> list[T]:
    """Each node's result. They work at the same time. A ConfigError from another node is raised with its address."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def start(node: Node) -> Any:
        there = NodeAffinitySchedulingStrategy(node.id, soft=False)
        return ray.remote(num_cpus=0, max_calls=1, scheduling_strategy=there)(function).remote(*arguments)

    def finish(node: Node) -> T:
        if node not in calls:
            return function(*arguments)
        try:
            return ray.get(calls[node])
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ConfigError):
                raise ConfigError(f"on the node at {node.address}, {error.cause}") from None
            raise

    here = ray.get_runtime_context().get_node_id()
    calls = {node: start(node) for node in nodes if node.id != here}
    results = {node: finish(node) for node in sorted(nodes, key=calls.__contains__)}  # this node's part first
    return [results[node] for node in nodes]
