"""The part of torch.cuda that a CPU-only build compiles out, over the emulator's native library."""

import contextlib
import ctypes
import os
import types
import warnings
import weakref
from pathlib import Path

import torch
from torch import cuda

CAPACITY = 8 << 30
# Some of those that torch.use_deterministic_algorithms lists as having no deterministic kernel on CUDA.
NONDETERMINISTIC = (
    "_adaptive_avg_pool2d_backward",
    "_ctc_loss_backward",
    "adaptive_max_pool2d_backward",
    "avg_pool3d_backward",
    "grid_sampler_2d_backward",
    "grid_sampler_3d_backward",
    "histc",
    "nll_loss2d_forward",
    "upsample_bicubic2d_backward",
)

native = ctypes.CDLL(str(Path(__file__).with_name("emulator.so")))
native.begin_capture.restype, native.replay.restype = ctypes.c_void_p, ctypes.c_char_p
native.live_bytes.restype = native.peak_bytes.restype = ctypes.c_int64
_state = types.SimpleNamespace(pid=None, cards=None, wait_mode=0, capturing=False)


@contextlib.contextmanager
def listening(listener):
    """Calls `listener(kind, what)` for each "wait" for the device, and each "nccl" or "gloo" collective on it."""
    callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(
        lambda *texts: listener(*map(bytes.decode, texts))
    )
    native.set_listener(callback)
    try:
        yield
    finally:
        native.set_listener(None)


def _cards():
    """As CUDA does, it reads the variable for the last time when it starts."""
    if _state.cards is not None:
        return _state.cards
    present = [str(number) for number in range(int(os.environ["EMULATED_GPUS"]))]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present)).split(",")
    cards = [each for each in chosen if each in present]
    native.set_card_count(len(cards))
    return cards


def _is_in_bad_fork():
    return _state.pid not in (None, os.getpid())


def _start():
    if _is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    if _state.pid:
        return
    if not _cards():
        raise RuntimeError("No CUDA GPUs are available")
    _state.pid, _state.cards, cuda._initialized = os.getpid(), _cards(), True
    cuda.default_generators = tuple(map(Generator, range(len(_state.cards))))
    for index in range(len(_state.cards)):
        native.open_card(index, _properties(index).uuid.encode())


def _index(device=None):
    return cuda._utils._get_device_index(device, optional=True)


def _exchange_device(index):
    if index < 0:
        return -1
    _start()
    if index >= len(_cards()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return native.exchange_card(index)


def _properties(device=None):
    # Each network namespace is a machine with cards of its own.
    uuid = f"{os.stat('/proc/self/ns/net').st_ino}-{_cards()[_index(device)]}"
    return types.SimpleNamespace(
        name="Emulated GPU", uuid=uuid, major=8, minor=0, total_memory=CAPACITY, multi_processor_count=108
    )


def _live_bytes(device=None):
    return native.live_bytes(_index(device))


def _set_wait_mode(mode):
    _state.wait_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)
    native.set_wait_mode(_state.wait_mode)


class Generator:
    """Its state is a CPU generator's, which Python can reach only while the two have changed places."""

    def __init__(self, index):
        self.index = index

    def manual_seed(self, seed):
        native.seed_card(self.index, ctypes.c_uint64(seed))
        return self

    def get_state(self):
        return self._as_host(torch.default_generator.get_state)

    def set_state(self, state):
        self._as_host(torch.default_generator.set_state, state)

    def _as_host(self, method, *arguments):
        native.swap_with_host_generator(self.index)
        try:
            return method(*arguments)
        finally:
            native.swap_with_host_generator(self.index)


class Event(torch.Event):
    def __new__(cls, *options, **more):
        return super().__new__(cls, "cuda")


def _new_stream(device=None, priority=0):
    _start()
    return torch.Stream(torch.device("cuda", _index(device)))


def _current_stream(device=None):
    _start()
    return torch.accelerator.current_stream(_index(device))


def _set_stream(stream):
    native.exchange_card(stream.device_index)
    native.set_stream(stream.device_index, ctypes.c_int64(stream.stream_id))


class _StreamType(type):
    def __call__(cls, *arguments, **options):
        return _new_stream(*arguments, **options)

    def __instancecheck__(cls, thing):
        return isinstance(thing, torch.Stream)


class Stream(metaclass=_StreamType):
    """torch's generic stream works through the emulator's device guard."""


class CUDAGraph:
    def capture_begin(self, *pool, **options):
        if _current_stream().stream_id == 0:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._random, self._graph = cuda.get_rng_state(), ctypes.c_void_p(native.begin_capture())
        weakref.finalize(self, native.destroy_graph, self._graph).atexit = False
        _state.capturing = True

    def capture_end(self):
        native.end_capture()
        cuda.set_rng_state(self._random)
        _state.capturing = False

    def replay(self):
        if failure := native.replay(self._graph):
            raise RuntimeError(failure.decode())


def _storage_on(storage, device, non_blocking=False):
    return torch.empty(storage.nbytes(), dtype=torch.uint8, device=device).untyped_storage().copy_(storage)


def _bytes_of(storage, count):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[:count]


def _install_storages():
    resize = torch.UntypedStorage.resize_

    def resize_anywhere(storage, size):
        if not storage.is_cuda:
            return resize(storage, size)
        other = torch.empty(size, dtype=torch.uint8, device=storage.device).untyped_storage()
        if kept := min(size, storage.nbytes()):
            _bytes_of(other, kept).copy_(_bytes_of(storage, kept))
        native.exchange_storages(ctypes.c_void_p(storage._cdata), ctypes.c_void_p(other._cdata))
        return storage

    torch.UntypedStorage.resize_ = resize_anywhere
    torch.UntypedStorage.clone = lambda storage: _storage_on(storage, storage.device)
    torch.storage._to = lambda storage, device, *_: (
        storage if storage.device == device else _storage_on(storage, device)
    )


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    admit, forget, candidate, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    (reset, update, new), (old_reset, old_update, old) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    new = (new + (reset + old_reset).sigmoid() * old).tanh()
    return new + (update + old_update).sigmoid() * (hidden - new), new


def _install_recurrent_cells():
    """These kernels exist for CUDA alone. Autograd goes through the operations that stand in for them."""
    _state.library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        _state.library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
        _state.library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")


def install():
    native.install(ctypes.c_int64(CAPACITY))
    _cards()
    for name in NONDETERMINISTIC:
        native.add_nondeterministic(f"aten::{name}".encode())
    functions = {
        "_lazy_init": _start,
        "_lazy_call": lambda call, **options: call() if cuda.is_initialized() else None,
        "device_count": lambda: len(_cards()),
    }
    vars(cuda.random).update(functions)
    vars(cuda).update(
        functions,
        is_available=lambda: bool(_cards()),
        _is_in_bad_fork=_is_in_bad_fork,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        get_device_properties=_properties,
        synchronize=lambda device=None: torch.accelerator.synchronize(_index(device)),
        get_sync_debug_mode=lambda: _state.wait_mode,
        set_sync_debug_mode=_set_wait_mode,
        empty_cache=lambda: None,
        mem_get_info=lambda device=None: (CAPACITY - _live_bytes(device), CAPACITY),
        memory_allocated=_live_bytes,
        memory_reserved=_live_bytes,
        max_memory_allocated=lambda device=None: native.peak_bytes(_index(device)),
        reset_peak_memory_stats=lambda device=None: native.reset_peak(_index(device)),
        Stream=Stream,
        Event=Event,
        current_stream=_current_stream,
        set_stream=_set_stream,
        CUDAGraph=CUDAGraph,
        is_current_stream_capturing=lambda: _state.capturing,
    )
    torch._C._cuda_setDevice, torch._C._cuda_getDevice = _exchange_device, lambda: native.exchange_card(-1)
    torch._C._host_emptyCache = torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch.backends.cuda.is_built = lambda: True
    torch.backends.cudnn.is_acceptable = lambda tensor: False
    _install_storages()
    _install_recurrent_cells()
