"""What the target's and the drafter's workers share: a cache, page tables and cursors, all by slot."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from coppice_kernels import ops_for
from coppice_kernels.layouts import CURSOR, PAGE_SIZE, PLACE, TREE, pages_for

from ..devices import choose_dtype, spare_memory, store_tightly, upload, upload_together
from ..errors import ConfigError
from ..models.cache import Cache
from ..models.linear import Linear
from ..models.shards import shard
from ..models.spec import StackSpec
from ..pair import Pair
from ..steps.moves import Location
from ..steps.plan import NewPages, StepPlan
from ..steps.reports import CacheSize, MemoryReport
from .memory import LATE_CUDA_BYTES
from .needs import Needs, StepBytes
from .offload.mover import Mover
from .offload.origin import Watch
from .shapes import round_shapes
from .tilings import card_name, use_stored_tilings

# The rows that a step committed, from which the drafter makes its context: int32 [rows, feature_width]; see PLACE.
Features = Tensor


def check_head_sizes(spec: StackSpec) -> None:
    sizes = {"head_dim": spec.attention.head_dim}
    if spec.delta:
        sizes |= {"linear_key_head_dim": spec.delta.key_dim, "linear_value_head_dim": spec.delta.value_dim}
    for name, size in sizes.items():
        if size not in (16, 32, 64, 128, 256):
            raise ConfigError(
                f"{name} is {size}, and the GPU kernels take powers of two from 16 to 256; set device to cpu"
            )


class Worker(ABC):
    """A worker is built in two stages: the constructor loads its weights, and `allocate` makes its cache.

    They are apart because the cache can be sized only once every worker on the device has loaded.

    A slot is a running sequence's row in every table. The slot after the last real one is the null slot. It pads
    batches, and since it has no tokens left, it never commits anything.
    """

    name: str  # among the workers of a replica

    def __init__(self, pair: Pair, spec: StackSpec, device: torch.device, ranks: int = 1, snapshots: int = 0) -> None:
        if device.type == "cuda":
            check_head_sizes(spec)
            use_stored_tilings(card_name(device))
        self.pair = pair
        self._watch = Watch(pair)
        self.device = device
        self.dtype = choose_dtype(pair.config, device)
        self.ops = ops_for(device)
        self.shapes = round_shapes(
            pair.target.stack, pair.speculation, pair.capacity, pair.numerics.arithmetic, on_gpu=device.type != "cpu"
        )
        self.null_slot = pair.capacity.null_slot
        self.slot_count = self.null_slot + 1
        self.cursor = self.integers(self.slot_count, CURSOR.FIELDS)
        tapped_bytes = len(pair.taps) * spec.hidden_size * self.dtype.itemsize
        self.feature_width = PLACE.FIELDS + tapped_bytes // torch.int32.itemsize
        self._spec = shard(spec, ranks)
        self._cache_slots = self.slot_count + snapshots
        self._slot_buffers: dict[int, tuple[tuple[int, ...], Tensor]] = {}  # by batch size: its slots, and the buffer

    @property
    def round_rows(self) -> int:
        """The most rows that this worker runs in one round."""
        return self.shapes.most_rows

    def integers(self, *shape: int, fill: int = 0) -> Tensor:
        return torch.full(shape, fill, dtype=torch.int32, device=self.device)

    def blank_trees(self, batch: int, nodes: int) -> Tensor:
        return self.integers(batch, TREE.FIELDS, nodes)

    def slots_on_device(self, slots: tuple[int, ...]) -> Tensor:
        """One buffer for each batch size, which graphs read in place. It is written only when the batch changes."""
        batch = len(slots)
        if batch not in self._slot_buffers:
            self._slot_buffers[batch] = (), self.integers(batch)
        held, buffer = self._slot_buffers[batch]
        if held != slots:
            buffer.copy_(upload(self.device, torch.tensor(slots, dtype=torch.int32)))
            self._slot_buffers[batch] = slots, buffer
        return buffer

    def settle(self, *models: nn.Module) -> None:
        """Ready loaded weights for serving."""
        reorders = self.pair.numerics.arithmetic.reorders_weights(self.device)
        for model in models:
            for module in model.modules():
                if reorders and isinstance(module, Linear):
                    module.settle()
                store_tightly(module.parameters(recurse=False))
        self.release_cached()

    def release_cached(self) -> None:
        """Loading and capturing leave freed blocks that serving cannot use, being of other sizes or streams."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    @abstractmethod
    def step_bytes(self) -> StepBytes: ...

    def needs(self) -> Needs:
        """What this worker will take on a GPU, besides its weights."""
        longest = self.pair.capacity.longest
        cache = self.make_cache(CacheSize(pages=1, max_model_len=longest), torch.device("meta"))
        page_bytes = cache.kv.nbytes
        page_table_bytes = self.slot_count * pages_for(longest) * torch.int32.itemsize
        steps = self.step_bytes()
        working = max(steps.eager, steps.graphs)  # a function runs once outside its graph before it is captured
        return Needs(cache.nbytes - page_bytes + page_table_bytes, steps.graphs + steps.kept, working, page_bytes)

    def memory(self) -> MemoryReport:
        name, spare = spare_memory(self.device, self.pair.config.gpu_memory_utilization)
        on_gpu = self.device.type != "cpu"
        needs = self.needs()
        still_to_take = needs.states + needs.graphs + needs.working + LATE_CUDA_BYTES
        return MemoryReport(name, on_gpu, spare, still_to_take if on_gpu else 0, needs.page_bytes)

    def make_cache(self, size: CacheSize, device: torch.device) -> Cache:
        return Cache(self._spec, size.pages, self._cache_slots, self.round_rows, device, self.dtype)

    def allocate(self, size: CacheSize) -> None:
        self.use_cache(self.make_cache(size, self.device), size)

    def use_cache(self, cache: Cache, size: CacheSize) -> None:
        self.cache = cache
        self.host_pages = np.zeros((self.slot_count, pages_for(size.max_model_len)), np.int32)
        self.pages = self.integers(*self.host_pages.shape)
        folder, origin = self.pair.config.disk_cache_folder, self._watch.origin(self.device)
        self.mover = Mover(self.name, self.by_page(), self.cache.by_slot(), self.device, folder, origin)

    def by_page(self) -> list[Tensor]:
        """All that this worker keeps for a page, each with the page's number as its first axis."""
        return self.cache.by_page()

    def prepare_cache(self, plan: StepPlan) -> None:
        """All that a step does to the cache before the model runs."""
        self.mover.run(plan.moves)
        shared_pages = {span.slot: span.start // PAGE_SIZE for span in plan.spans}  # they are only read
        self.mover.wait_for(
            Location(is_snapshot=False, number=page)
            for new in plan.new_pages
            for page in new.pages[shared_pages.get(new.slot, 0) :]
        )
        self._take_pages(plan.new_pages)
        if plan.admissions and self.cache.recurrent:
            (slots,) = upload_together(self.device, np.array([admission.slot for admission in plan.admissions]))
            self.cache.clear(slots)
        for admission in plan.admissions:
            if admission.snapshot is not None:
                self.mover.copy_slot(admission.snapshot, admission.slot)

    def _take_pages(self, new_pages: tuple[NewPages, ...]) -> None:
        """Write new pages into the page table, on the host and on the device."""
        if not new_pages:
            return
        slots = np.repeat([new.slot for new in new_pages], [len(new.pages) for new in new_pages])
        entries = np.concatenate([np.arange(len(new.pages)) + new.first for new in new_pages])
        pages = np.concatenate([new.pages for new in new_pages])
        self.host_pages[slots, entries] = pages
        device_slots, device_entries, device_pages = upload_together(self.device, slots, entries, pages)
        self.pages[device_slots, device_entries] = device_pages
