"""Records dispatches and copies into command buffers, submits them and waits for them."""

import struct
import time
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from dllama.backends.vulkan.api import Handle, check, create, ffi, lib, vk
from dllama.backends.vulkan.device import Device, Queue
from dllama.backends.vulkan.memory import Buffer
from dllama.backends.vulkan.pipelines import BINDINGS, manifest
from dllama.backends.vulkan.waves import Dispatch, in_waves

NONE = 0xFFFFFFFF  # for an argument that names nothing
_SPIN_SECONDS = 0.01  # waking from a blocking wait costs 30 µs, which a longer wait hides
# For each submission. A software device compiles a kernel when it first runs it.
_DEADLINE_SECONDS, _SOFTWARE_DEADLINE_SECONDS = 60, 180
_MOST_AWAITED = 10  # a long step has thousands, and a hung driver must not hold it for hours
_COMPUTE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_ANY_STAGE = vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT
_WAITING_STAGES = ffi.new("uint32_t[]", [_ANY_STAGE])
_BETWEEN_SHADERS = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT,
    dstAccessMask=vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT,
)
_BEFORE_ANYTHING = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_MEMORY_WRITE_BIT,
    dstAccessMask=vk.VK_ACCESS_MEMORY_READ_BIT
    | vk.VK_ACCESS_MEMORY_WRITE_BIT
    | vk.VK_ACCESS_HOST_READ_BIT,
)

# Each row of the array is (source offset, destination offset, size).
Copy = tuple[Buffer, Buffer, ArrayLike]


@cache
def _argument_layout(shader: str) -> tuple[dict[str, float], struct.Struct]:
    kinds = manifest()["shaders"][shader]["arguments"]
    codes = "".join("f" if kind == "float" else "I" for kind in kinds.values())
    return dict.fromkeys(kinds, 0), struct.Struct(f"={codes}")


def _barrier(commands: Handle, before: int, after: int, barrier: Handle) -> None:
    nothing = (0, ffi.NULL) * 2
    lib.vkCmdPipelineBarrier(commands, before, after, 0, 1, ffi.addressof(barrier), *nothing)


class Recording:
    """Command buffers that are submitted one by one, any number of times.

    It may be recorded in several goes, each of which returns its own submissions.
    """

    def __init__(self, device: Device, queue: Queue = "main") -> None:
        self._device, family = device, device.families[queue]
        self._pool = create("CommandPool", device.handle, queueFamilyIndex=family)
        self._descriptors: list[Handle] = []
        self._timers: list[tuple[Handle, list[str]]] = []  # queries, and their spans' labels
        self.submissions: list[Handle] = []

    def record_copies(self, copies: Iterable[Copy]) -> list[Handle]:
        commands = self._begin()
        for source, destination, spans in copies:
            regions = np.ascontiguousarray(spans, np.uint64)
            pointer = ffi.from_buffer("VkBufferCopy[]", regions)
            lib.vkCmdCopyBuffer(commands, source.handle, destination.handle, len(regions), pointer)
        self._end(commands)
        return self.submissions[-1:]

    def record(self, dispatches: Sequence[Dispatch], work_limit: int, timed: bool) -> list[Handle]:
        """Starts a new submission before any would pass `work_limit` operations."""
        shared = self._device.pipelines
        waves, dispatches = zip(*in_waves(dispatches), strict=True)
        pipelines = shared.get(dispatch.kernel for dispatch in dispatches)
        sets = self._describe(dispatches)
        first, queries, labels = len(self.submissions), None, list[str]()
        commands, work = self._begin(), 0
        if timed and self._device.timestamp_bits:
            queries = self._start_timing(commands, len(dispatches) + 1)
            self._timers.append((queries, labels))
        for index, dispatch in enumerate(dispatches):
            if work and work + dispatch.operations > work_limit:
                self._end(commands)
                commands, work = self._begin(), 0
            elif index and waves[index] != waves[index - 1]:
                _barrier(commands, _COMPUTE, _COMPUTE, _BETWEEN_SHADERS)
            work += dispatch.operations
            zeros, packer = _argument_layout(dispatch.kernel.shader)
            arguments = packer.pack(*(zeros | dispatch.arguments).values())
            point, stage = vk.VK_PIPELINE_BIND_POINT_COMPUTE, vk.VK_SHADER_STAGE_COMPUTE_BIT
            lib.vkCmdBindPipeline(commands, point, pipelines[dispatch.kernel])
            lib.vkCmdBindDescriptorSets(
                commands, point, shared.layout, 0, 1, sets + index, 0, ffi.NULL
            )
            lib.vkCmdPushConstants(commands, shared.layout, stage, 0, len(arguments), arguments)
            lib.vkCmdDispatch(commands, *dispatch.groups)
            last = index + 1 == len(dispatches) or dispatches[index + 1].label != dispatch.label
            if queries and last:
                labels.append(dispatch.label)
                lib.vkCmdWriteTimestamp(commands, _COMPUTE, queries, len(labels))
        self._end(commands)
        return self.submissions[first:]

    def timings(self) -> list[tuple[str, float]]:
        """Seconds by label, for the run that has just ended."""
        return [span for timer in self._timers for span in self._spans(*timer)]

    def free(self) -> None:
        lib.vkDestroyCommandPool(self._device.handle, self._pool, ffi.NULL)
        self._pool = ffi.NULL
        while self._descriptors:
            lib.vkDestroyDescriptorPool(self._device.handle, self._descriptors.pop(), ffi.NULL)
        while self._timers:
            lib.vkDestroyQueryPool(self._device.handle, self._timers.pop()[0], ffi.NULL)

    def _spans(self, queries: Handle, labels: list[str]) -> list[tuple[str, float]]:
        ticks = np.zeros(len(labels) + 1, np.uint64)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        into = ticks.nbytes, ffi.from_buffer(ticks), ticks.itemsize, flags
        check(lib.vkGetQueryPoolResults(self._device.handle, queries, 0, len(ticks), *into))
        spans = np.diff(ticks) & np.uint64((1 << self._device.timestamp_bits) - 1)
        seconds = spans * (self._device.adapter.limits.timestampPeriod * 1e-9)
        return list(zip(labels, seconds.tolist(), strict=True))

    def _begin(self) -> Handle:
        allocated = ffi.new("VkCommandBuffer[1]")
        info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        check(lib.vkAllocateCommandBuffers(self._device.handle, ffi.addressof(info), allocated))
        begin = vk.VkCommandBufferBeginInfo()
        check(lib.vkBeginCommandBuffer(allocated[0], ffi.addressof(begin)))
        self.submissions.append(vk.VkSubmitInfo(commandBufferCount=1, pCommandBuffers=allocated))
        return allocated[0]

    def _end(self, commands: Handle) -> None:
        _barrier(commands, _ANY_STAGE, _ANY_STAGE | vk.VK_PIPELINE_STAGE_HOST_BIT, _BEFORE_ANYTHING)
        check(lib.vkEndCommandBuffer(commands))

    def _start_timing(self, commands: Handle, count: int) -> Handle:
        queries = create(
            "QueryPool", self._device.handle, queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count
        )
        lib.vkCmdResetQueryPool(commands, queries, 0, count)
        lib.vkCmdWriteTimestamp(commands, _COMPUTE, queries, 0)
        return queries

    def _describe(self, dispatches: Sequence[Dispatch]) -> Handle:
        device, kind = self._device.handle, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        count = len(dispatches)
        sizes = [vk.VkDescriptorPoolSize(kind, count * BINDINGS)]
        self._descriptors.append(create("DescriptorPool", device, maxSets=count, pPoolSizes=sizes))
        sets = ffi.new("VkDescriptorSet[]", count)
        info = vk.VkDescriptorSetAllocateInfo(
            descriptorPool=self._descriptors[-1],
            pSetLayouts=[self._device.pipelines.set_layout] * count,
        )
        check(lib.vkAllocateDescriptorSets(device, ffi.addressof(info), sets))
        write = vk.VkWriteDescriptorSet(descriptorCount=BINDINGS, descriptorType=kind)
        for index, dispatch in enumerate(dispatches):
            numbers = manifest()["shaders"][dispatch.kernel.shader]["buffers"]
            # Every binding must be valid, and nothing writes the vectors or the moves.
            regions = [dispatch.buffers.get("vectors") or dispatch.buffers["moves"]] * BINDINGS
            for name, region in dispatch.buffers.items():
                regions[numbers[name]] = region
            infos = ffi.new(
                "VkDescriptorBufferInfo[]", [(r.buffer.handle, r.offset, r.size) for r in regions]
            )
            write.dstSet, write.pBufferInfo = sets[index], infos
            lib.vkUpdateDescriptorSets(device, 1, ffi.addressof(write), 0, ffi.NULL)
        return sets


class Runner:
    """Has at most one recording in flight; or whatever was enqueued, until it is drained."""

    def __init__(self, device: Device, queue: Queue = "main") -> None:
        self._device, self._queue = device, device.queues[queue]
        self._fence = ffi.new("VkFence*", create("Fence", device.handle))
        self._first_fence = ffi.new("VkFence*", create("Fence", device.handle))
        self._marked = False  # the first submission in flight signals that fence
        self._in_flight = self._enqueued = 0  # submissions
        self._disposable: Recording | None = None
        software = device.adapter.kind == "software"
        # A software device needs the core that a spinning wait would take.
        self._spin_seconds = 0 if software else _SPIN_SECONDS
        self._deadline_ns = 10**9 * (_SOFTWARE_DEADLINE_SECONDS if software else _DEADLINE_SECONDS)

    def start(self, recording: Recording, marks_first: bool = False) -> None:
        """If it `marks_first`, the first submission can be awaited alone."""
        *earlier, last = recording.submissions
        fence = self._first_fence[0] if marks_first else ffi.NULL
        with self._device.queue_lock:
            for submission in earlier:
                check(lib.vkQueueSubmit(self._queue, 1, ffi.addressof(submission), fence))
                fence = ffi.NULL
            check(lib.vkQueueSubmit(self._queue, 1, ffi.addressof(last), self._fence[0]))
        self._in_flight = len(recording.submissions)
        self._marked = marks_first and bool(earlier)

    def enqueue(
        self, submissions: list[Handle], wait: Handle = None, signal: Handle = None
    ) -> None:
        """Behind what is enqueued already, and between two semaphores."""
        batch = ffi.new("VkSubmitInfo[]", submissions)
        semaphores = ffi.new("VkSemaphore[]", [wait or ffi.NULL, signal or ffi.NULL])
        if wait:
            batch[0].waitSemaphoreCount, batch[0].pWaitSemaphores = 1, semaphores
            batch[0].pWaitDstStageMask = _WAITING_STAGES
        if signal:
            last = batch[len(batch) - 1]
            last.signalSemaphoreCount, last.pSignalSemaphores = 1, semaphores + 1
        with self._device.queue_lock:
            for index in range(len(batch)):
                check(lib.vkQueueSubmit(self._queue, 1, batch + index, ffi.NULL))
                self._enqueued += 1

    def mark(self, behind: "Runner") -> None:
        """`wait` will be for all that is enqueued so far, by that runner of the same queue."""
        self.wait()
        with self._device.queue_lock:
            check(lib.vkQueueSubmit(self._queue, 0, ffi.NULL, self._fence[0]))
        self._in_flight = min(max(behind._enqueued, 1), _MOST_AWAITED)

    def is_done(self) -> bool:
        return not (self._in_flight and lib.vkGetFenceStatus(self._device.handle, self._fence[0]))

    def drain(self) -> None:
        if self._enqueued:
            self.mark(self)
            self._enqueued = 0
        self.wait()

    def start_copies(self, copies: Iterable[Copy]) -> None:
        self.wait()
        self._disposable = Recording(self._device)
        self._disposable.record_copies(copies)
        self.start(self._disposable)

    def wait_for_first(self) -> None:
        """For the first submission if that was marked, and else for all."""
        if self._marked:
            self._await(self._first_fence, 1)
        else:
            self.wait()

    def wait(self) -> None:
        if not self._in_flight:
            return
        self._await(self._fence, self._in_flight)
        check(lib.vkResetFences(self._device.handle, 1, self._fence))
        if self._marked:
            check(lib.vkResetFences(self._device.handle, 1, self._first_fence))
        self._in_flight, self._marked = 0, False
        self._dispose()

    def close(self) -> None:
        self._dispose()
        for fence in (self._fence, self._first_fence):
            lib.vkDestroyFence(self._device.handle, fence[0], ffi.NULL)
            fence[0] = ffi.NULL
        self._in_flight, self._marked = 0, False

    def _await(self, fence: Handle, submissions: int) -> None:
        device, handle, status = self._device.handle, fence[0], lib.vkGetFenceStatus
        stop_spinning = time.perf_counter() + self._spin_seconds
        while (result := status(device, handle)) > 0 and time.perf_counter() < stop_spinning:
            pass
        if result:
            check(lib.vkWaitForFences(device, 1, fence, 1, self._deadline_ns * submissions))

    def _dispose(self) -> None:
        if self._disposable:
            self._disposable.free()
            self._disposable = None
