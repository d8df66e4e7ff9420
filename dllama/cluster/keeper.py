"""A node's loaded shard, which outlasts a repair if the new plan has the same one."""

from collections.abc import Callable

from msgspec.structs import replace

from dllama.cluster.messages import Offer
from dllama.graph.shard import Shard
from dllama.models.spec import ModelSpec
from dllama.node import automatic, machine
from dllama.node.devices import Devices
from dllama.node.node import Holding, Node
from dllama.plan.options import DeviceOptions
from dllama.plan.survey import Capacity


class Keeper:
    def __init__(self, options: DeviceOptions, found: Devices | None = None) -> None:
        self._options, self._found = options, found
        self.node: Node | None = None
        self._holds: tuple[ModelSpec, Shard, str] | None = None
        self._capacity: Capacity | None = None  # as it was before the shard took its part

    @property
    def devices(self) -> Devices:
        self._found = self._found or Devices.find(self._options)
        return self._found

    def offer(self, spec: ModelSpec, measure: bool) -> Offer:
        """The shard counts as free memory. Timing needs that memory, and so costs the shard."""
        if measure:
            self.drop()
        leanest = replace(spec, few_logits=True)  # so a node that holds the model can be timed
        speed = automatic.node_speed(self.devices, leanest) if measure else None
        stall = machine.mean_stall() if measure else 0.0
        machine.return_memory()
        capacity = automatic.capacity(self.devices, spec)
        if self.node and self._capacity and self._capacity.memory > capacity.memory:
            capacity = self._capacity
        self._capacity = capacity
        return Offer(capacity, speed, stall, machine.resident_memory())

    def preview(self, spec: ModelSpec, shard: Shard) -> list[Holding]:
        """What `load` would give each device."""
        self.drop()
        return automatic.settle(self.devices, spec, shard).holdings(spec, shard)

    def keep(self, spec: ModelSpec, shard: Shard, fingerprint: str) -> Node | None:
        """The node, if it holds just that. Any other is freed."""
        if self.node and self._holds == (spec, shard, fingerprint):
            self.node.busy_seconds = 0.0
        else:
            self.drop()
        return self.node

    def load(
        self, spec: ModelSpec, shard: Shard, fingerprint: str, fill: Callable[[Node], None]
    ) -> Node:
        try:
            node = self.node = automatic.settle(self.devices, spec, shard).open_node(spec, shard)
            fill(node)
        except BaseException:
            self.drop()
            raise
        self._holds = spec, shard, fingerprint
        return node

    def drop(self) -> None:
        node, self.node, self._holds = self.node, None, None
        if node:
            self._found = None
            node.close()
            machine.return_memory()

    def forget(self) -> None:
        """Also what the devices had free, which has changed by the next run."""
        self.drop()
        self._found = self._capacity = None
