"""A stand-in for libcuda, behind the same C functions, that refuses what the driver's documentation forbids.

Device memory is the host's. What a kernel writes to pinned memory shows on the host only after a
synchronization. Work runs as it is queued, so that torch's CPU operations stay in order with it; with `lazy`
it runs only when its own stream is synchronized.

Where the documentation leaves room, it takes the strict side:

- Each thread starts without a context, and a call without one of this device fails. A green context has a
  default stream of its own.
- During a capture, launches are recorded with a copy of their argument. A wait, a load or an allocation ruins
  the capture, unless the thread is in relaxed mode.
- A function is found only at the version whose signature the stand-in has.
"""

import collections
import contextlib
import ctypes
import dataclasses
import enum
import itertools
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p

POISON = 0x7F
CONTEXT, GREEN_CONTEXT, OTHER_DEVICES_CONTEXT = 0xC0, 0xC1, 0xD0
DEVICE = 7  # a handle, which need not be the ordinal
PER_THREAD_STREAM = 2
GLOBAL_MODE, RELAXED_MODE = 0, 2
DEVICE_MAP = 2
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76


class Status(enum.IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    INVALID_HANDLE = 400
    ILLEGAL_ADDRESS = 700
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    UNKNOWN = 999


NAMES = {status: ctypes.create_string_buffer(f"CUDA_ERROR_{status.name}".encode()) for status in Status}


class Refusal(Exception):
    """Becomes the status that a function returns."""


def require(condition, status):
    if not condition:
        raise Refusal(status)


@dataclasses.dataclass
class Graph:
    work: list = dataclasses.field(default_factory=list)
    arrays: list = dataclasses.field(default_factory=list)
    is_valid: bool = True

    def replay(self):
        for job in self.work:
            job()


@dataclasses.dataclass
class Stream:
    id: int
    queue: list = dataclasses.field(default_factory=list)
    graph: Graph | None = None

    def drain(self):
        while self.queue:
            self.queue.pop(0)()


class ThreadState(threading.local):
    def __init__(self):
        self.contexts = []
        self.capture_mode = GLOBAL_MODE
        self.stream = None

    @property
    def context(self):
        return self.contexts[-1] if self.contexts else None


FUNCTIONS = {}  # by name: the version, the C type, and whether it needs the context


def function(version, *parameters, in_context=True):
    def declare(method):
        FUNCTIONS[method.__name__] = version, ctypes.CFUNCTYPE(c_int, *parameters), in_context
        return method

    return declare


class Driver:
    def __init__(self, find_kernel):
        self.find_kernel = find_kernel  # from a symbol to a kernels.Kernel
        self.version, self.capability = 13000, 90
        self.lazy = False
        self.calls = collections.Counter()
        self.failures = {}  # the status for (function, its nth call)
        self.launches = []
        self.errors = []  # exceptions cannot cross C, so they are kept here
        self.thread = ThreadState()
        self._initialized = False
        self._ids = itertools.count(1)
        self._streams, self._handles = {}, {}
        self._pinned = []  # what the host sees, and what the device does
        self._exported = {
            name: kind(self._export(name, in_context)) for name, (_, kind, in_context) in FUNCTIONS.items()
        }
        self.entry = ctypes.cast(self._exported["cuGetProcAddress"], c_void_p).value

    def _export(self, name, in_context):
        def call(*arguments):
            self.calls[name] += 1
            try:
                if status := self.failures.get((name, self.calls[name])):
                    return status
                exempt = name in ("cuGetProcAddress", "cuGetErrorName", "cuInit")
                require(self._initialized or exempt, Status.NOT_INITIALIZED)
                require(
                    not in_context or self.thread.context in (CONTEXT, GREEN_CONTEXT), Status.INVALID_CONTEXT
                )
                getattr(self, name)(*arguments)
            except Refusal as refusal:
                return refusal.args[0]
            except BaseException as error:
                self.errors.append(error)
                return Status.LAUNCH_FAILED
            return 0

        return call

    # For tests, which play the array library.

    def stream(self, handle):
        if handle == PER_THREAD_STREAM:
            self.thread.stream = self.thread.stream or self.stream(object())
            return self.thread.stream
        key = handle or (GREEN_CONTEXT if self.thread.context == GREEN_CONTEXT else 0)
        return self._streams.get(key) or self._streams.setdefault(key, Stream(next(self._ids)))

    def destroy_stream(self, handle):
        """Its work goes on, and the next stream may get its handle."""
        return self._streams.setdefault(object(), self._streams.pop(handle))

    @contextlib.contextmanager
    def capture(self, handle):
        stream = self.stream(handle)
        stream.graph = graph = Graph()
        try:
            yield graph
        finally:
            stream.graph = None
        assert graph.is_valid, "a call that a capture forbids has ruined it"

    # The rules.

    def _forbidden_in_capture(self, streams=(), is_unsafe=True):
        """An unsafe call ruins any capture, unless the thread is relaxed; one on its stream always does."""
        if is_unsafe and self.thread.capture_mode != RELAXED_MODE:
            streams = list(self._streams.values())
        graphs = [stream.graph for stream in streams if stream.graph]
        for graph in graphs:
            graph.is_valid = False
        require(not graphs, Status.STREAM_CAPTURE_UNSUPPORTED)

    def _enqueue(self, handle, job):
        stream = self.stream(handle)
        if stream.graph:
            require(stream.graph.is_valid, Status.STREAM_CAPTURE_INVALIDATED)
            stream.graph.work.append(job)
        elif self.lazy:
            stream.queue.append(job)
        else:
            job()

    def _synchronize(self, streams):
        self._forbidden_in_capture(streams)
        for stream in streams:
            stream.drain()
        for host, device in self._pinned:
            ctypes.memmove(host, device, len(host))

    def _on_device(self, address, size=1):
        """Where the device sees pinned memory. None for any other."""
        for host, device in self._pinned:
            if 0 <= (offset := address - ctypes.addressof(host)) < len(host):
                require(offset + size <= len(host), Status.INVALID_VALUE)
                return ctypes.addressof(device) + offset

    def _handle_of(self, thing):
        self._handles[handle := next(self._ids)] = thing
        return handle

    # The functions.

    @function(12000, c_char_p, POINTER(c_void_p), c_int, c_uint64, c_void_p, in_context=False)
    def cuGetProcAddress(self, symbol, found, version, flags, symbol_status):
        require(version <= self.version and flags == 0, Status.INVALID_VALUE)
        name = symbol.decode()
        is_known = name in FUNCTIONS and FUNCTIONS[name][0] == version
        found[0] = ctypes.cast(self._exported[name], c_void_p).value if is_known else None

    @function(6000, c_int, POINTER(c_void_p), in_context=False)
    def cuGetErrorName(self, status, name):
        require(status in NAMES, Status.INVALID_VALUE)
        name[0] = ctypes.addressof(NAMES[status])

    @function(2000, c_uint, in_context=False)
    def cuInit(self, flags):
        require(flags == 0, Status.INVALID_VALUE)
        self._initialized = True

    @function(2020, POINTER(c_int), in_context=False)
    def cuDriverGetVersion(self, version):
        version[0] = self.version

    @function(2000, POINTER(c_int), c_int, in_context=False)
    def cuDeviceGet(self, device, ordinal):
        require(ordinal == 0, Status.INVALID_DEVICE)
        device[0] = DEVICE

    @function(2000, POINTER(c_int), c_int, c_int, in_context=False)
    def cuDeviceGetAttribute(self, value, attribute, device):
        require(device == DEVICE, Status.INVALID_DEVICE)
        value[0] = {CAPABILITY_MAJOR: self.capability // 10, CAPABILITY_MINOR: self.capability % 10}[
            attribute
        ]

    @function(7000, POINTER(c_void_p), c_int, in_context=False)
    def cuDevicePrimaryCtxRetain(self, context, device):
        require(device == DEVICE, Status.INVALID_DEVICE)
        context[0] = CONTEXT

    @function(4000, POINTER(c_void_p), in_context=False)
    def cuCtxGetCurrent(self, context):
        context[0] = self.thread.context

    @function(2000, POINTER(c_int), in_context=False)
    def cuCtxGetDevice(self, device):
        require(self.thread.context, Status.INVALID_CONTEXT)
        device[0] = DEVICE + (self.thread.context == OTHER_DEVICES_CONTEXT)

    @function(4000, c_void_p, in_context=False)
    def cuCtxPushCurrent(self, context):
        require(context == CONTEXT, Status.INVALID_CONTEXT)
        self.thread.contexts.append(context)

    @function(4000, POINTER(c_void_p))
    def cuCtxPopCurrent(self, context):
        context[0] = self.thread.contexts.pop()

    @function(2000)
    def cuCtxSynchronize(self):
        is_green = self.thread.context == GREEN_CONTEXT
        self._synchronize([self.stream(0)] if is_green else list(self._streams.values()))

    @function(10010, POINTER(c_int), in_context=False)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        require(0 <= mode[0] <= RELAXED_MODE, Status.INVALID_VALUE)
        mode[0], self.thread.capture_mode = self.thread.capture_mode, mode[0]

    @function(2000, POINTER(c_void_p), c_void_p)
    def cuModuleLoadData(self, module, image):
        self._forbidden_in_capture()
        require(ctypes.string_at(image, 4) == b"\x7fELF", Status.INVALID_VALUE)
        module[0] = self._handle_of("module")

    @function(2000, POINTER(c_void_p), c_void_p, c_char_p)
    def cuModuleGetFunction(self, found, module, symbol):
        self._forbidden_in_capture()  # the driver may load a kernel's code only now
        require(self._handles.get(module) == "module", Status.INVALID_HANDLE)
        found[0] = self._handle_of(self.find_kernel(symbol))

    @function(2020, POINTER(c_void_p), c_size_t, c_uint)
    def cuMemHostAlloc(self, address, size, flags):
        self._forbidden_in_capture()
        require(flags == DEVICE_MAP, Status.INVALID_VALUE)
        host, device = (ctypes.create_string_buffer(bytes([POISON]) * size, size) for _ in range(2))
        self._pinned.append((host, device))
        address[0] = ctypes.addressof(host)

    @function(3020, POINTER(c_uint64), c_void_p, c_uint)
    def cuMemHostGetDevicePointer(self, address, host, flags):
        require(flags == 0 and self._on_device(host), Status.INVALID_VALUE)
        address[0] = self._on_device(host)

    @function(3020, c_uint64, c_ubyte, c_size_t, c_void_p)
    def cuMemsetD8Async(self, address, value, size, stream):
        self._enqueue(stream, lambda: ctypes.memset(address, value, size))

    @function(3020, c_void_p, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        if pinned := self._on_device(target, size):
            return self._enqueue(stream, lambda: ctypes.memmove(pinned, source, size))
        self._forbidden_in_capture([self.stream(stream)])
        self.stream(stream).drain()  # a copy to pageable memory blocks
        ctypes.memmove(target, source, size)

    @function(10000, c_void_p, POINTER(c_int))
    def cuStreamIsCapturing(self, stream, status):
        graph = self.stream(stream).graph
        status[0] = 0 if graph is None else 1 if graph.is_valid else 2

    @function(12000, c_void_p, POINTER(c_uint64))
    def cuStreamGetId(self, stream, found):
        self._forbidden_in_capture([self.stream(stream)], is_unsafe=False)
        found[0] = self.stream(stream).id

    @function(2000, c_void_p)
    def cuStreamSynchronize(self, stream):
        self._synchronize([self.stream(stream)])

    @function(4000, c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(self, handle, blocks, gy, gz, threads, by, bz, shared, stream, parameters, extra):
        assert (gy, gz, by, bz, shared, extra) == (1, 1, 1, 1, 0, None), "not emulated"
        require(self._handles.get(handle, "module") != "module", Status.INVALID_HANDLE)
        require(0 < blocks < 2**31 and 0 < threads <= 1024, Status.INVALID_VALUE)
        kernel = self._handles[handle]
        argument = ctypes.string_at(parameters[0], kernel.argument_bytes)  # the caller's may not last
        self.launches.append(kernel.name)
        self._enqueue(stream, lambda: kernel.run(blocks, threads, argument))
