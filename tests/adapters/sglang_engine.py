"""Runs whole SGLang engines on a CPU, on orders read from standard input.

SGLang moves pages between the device and its host pool only with GPU kernels. Plain torch copies
stand in for those and for page-locking; the scheduler, the radix tree, the keys, the cache
controller and the host pool are SGLang's own.
"""

import contextlib
import json
import multiprocessing
import os
import signal
from itertools import chain
from types import SimpleNamespace

import msgspec
import torch


def stand_in_for_the_gpu():
    from sglang.srt.managers import cache_controller
    from sglang.srt.mem_cache.pool_host import common
    from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
    from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

    def pairs(pool):
        """Each layer's host and device tensors, with slots as their first dimension."""
        if isinstance(pool, MLATokenToKVPoolHost):
            return list(zip(pool.data_refs, pool.device_kv_buffers, strict=True))
        if isinstance(pool, MambaPoolHost):
            hosts = [each[:, :, 0].unbind(1) for each in (pool.temporal_buffer, *pool.conv_buffer)]
            devices = [pool.temporal_device_layers, *pool.conv_device_layers]
            return list(zip(chain(*hosts), chain(*devices), strict=True))
        hosts = pool.k_data_refs + pool.v_data_refs
        return list(zip(hosts, pool.device_k_buffers + pool.device_v_buffers, strict=True))

    def backup(pool, _device_pool, host_indices, device_indices, *_, **__):
        for host, device in pairs(pool):
            host[host_indices] = device[device_indices]

    def load(pool, _device_pool, host_indices, device_indices, layer_id, *_, **__):
        layers = getattr(pool, "num_mamba_layers", None) or pool.layer_num
        for host, device in pairs(pool)[layer_id::layers]:
            device[device_indices] = host[host_indices]

    def pageable(create):
        return lambda *arguments, pin_memory=False, **options: create(*arguments, **options)

    torch.tensor, torch.zeros = pageable(torch.tensor), pageable(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor
    for kind in (MHATokenToKVPoolHost, MLATokenToKVPoolHost, MambaPoolHost):
        kind.backup_from_device_all_layer, kind.load_to_device_per_layer = backup, load
    common._cuda_host_register = lambda *_, **__: None
    cache_controller.async_h2d_tensor = lambda tensor, **_: tensor
    torch.cpu.Stream.wait_event = lambda *_: None


def stand_in_for_window_attention():
    """SGLang's plain attention writes a window to its own pool, but reads it by the full slots."""
    from sglang.srt.layers.attention import torch_native_backend as plain

    def reading_windows(forward):
        def run(backend, q, k, v, layer, *arguments, **options):
            pool = backend.req_to_token_pool
            if backend.use_sliding_window_kv_pool and (layer.sliding_window_size or -1) > -1:
                slots = pool.req_to_token.flatten().long()
                slots = backend.runner_ids.ids_in(plain.IdSpaceKind.SLIDING_WINDOW, slots)
                slots = slots.view(pool.req_to_token.shape)
                backend.req_to_token_pool = SimpleNamespace(req_to_token=slots)
            try:
                return forward(backend, q, k, v, layer, *arguments, **options)
            finally:
                backend.req_to_token_pool = pool

        return run

    backend = plain.TorchNativeAttnBackend
    backend.forward_extend = reading_windows(backend.forward_extend)
    backend.forward_decode = reading_windows(backend.forward_decode)


def keep_attention_latent():
    """SGLang would expand it for a first prefill, which its plain attention cannot read."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    latent = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: latent)


def stand_in_for_the_convolution():
    """LFM2's recurrent layers need no other kernel."""
    from sglang.srt.models import lfm2

    def convolve(inputs, weight, bias, state):
        joined = torch.cat([state.to(inputs.dtype), inputs], dim=1)
        state.copy_(joined[:, -state.shape[1] :])
        return torch.conv1d(joined, weight[:, None], bias, groups=len(weight))

    def prefill(
        x, weight, bias, query_start_loc, cache_indices, has_initial_state, conv_states, **_
    ):
        for slot in cache_indices[~has_initial_state].tolist():
            conv_states[slot] = 0
        parts = zip(x.split(query_start_loc.diff().tolist(), 1), cache_indices, strict=True)
        return torch.cat([convolve(part, weight, bias, conv_states[at]) for part, at in parts], 1)

    def decode(x, states, weight, bias, conv_state_indices, **_):
        rows = zip(x[:, :, None], conv_state_indices, strict=True)
        return torch.cat([convolve(row, weight, bias, states[at]) for row, at in rows], 1).T

    lfm2.causal_conv1d_fn, lfm2.causal_conv1d_update = prefill, decode


def stand_in_for_a_trainer():
    """A trainer can write straight into the engine's memory, and then only say that it has."""
    from sglang.srt.managers.scheduler import Scheduler

    handle = Scheduler._process_input_request

    def write_and_handle(scheduler, message):
        if type(message).__name__ in ("EndWeightUpdateReqInput", "UpdateWeightVersionReqInput"):
            scheduler.tp_worker.model_runner.model.model.layers[
                0
            ].input_layernorm.weight.data.neg_()
        return handle(scheduler, message)

    Scheduler._process_input_request = write_and_handle


def plant(bug):
    """Undo one of the connector's safeguards, in this engine."""
    from kvcached.connectors.sglang import _safe_messages, _scope, _storage, _watch

    match bug:
        case "session":
            _safe_messages.HARMLESS_MESSAGES |= {
                "BeginWeightUpdateReqInput",
                "EndWeightUpdateReqInput",
            }
        case "version":
            _safe_messages.HARMLESS_MESSAGES |= {"UpdateWeightVersionReqInput"}
        case "extra_key":
            _watch.Watcher._fault_of = lambda *_: None
        case "tails":
            _storage.KvcachedStorage.batch_get_v2 = lambda _, transfers, **__: {
                each.name: [True] * len(each.keys) for each in transfers
            }
        case "adapter_files":
            _scope.files_fingerprint = lambda path: path.name


def serve(arguments, pipe):
    import sglang
    from sglang.srt.managers.io_struct import GenerateReqInput, UpdateWeightVersionReqInput

    if bug := arguments.pop("planted_bug", None):
        plant(bug)
    engine = sglang.Engine(**arguments)
    manager, wait = engine.tokenizer_manager, engine.loop.run_until_complete
    # As the HTTP server does them: `Engine` lacks these, or some of their fields.
    calls = {
        "generate": lambda **fields: wait(
            anext(manager.generate_request(GenerateReqInput(**fields), None))
        ),
        "clear": lambda: wait(manager.clear_hicache_storage()),
        "state": lambda: wait(manager.get_internal_state())[0]["kvcached_uncached"],
        "saved": lambda: wait(manager.get_internal_state())[0]["kvcached_saved"],
        "update_weight_version": lambda **fields: wait(
            manager.update_weight_version(UpdateWeightVersionReqInput(**fields))
        ),
    }
    try:
        pipe.send_bytes(b"null")
        while order := json.loads(pipe.recv_bytes()):
            name = order.pop("call")
            result = (calls.get(name) or getattr(engine, name))(**order)
            pipe.send_bytes(json.dumps(result, default=msgspec.structs.asdict).encode())
    finally:
        engine.shutdown()


def reply_of(child, pipe):
    # The engine's own children can keep the pipe open after it has gone.
    with contextlib.suppress(EOFError):
        while child.is_alive():
            if pipe.poll(0.1):
                return pipe.recv_bytes().decode()
    child.join()
    return json.dumps({"exited": child.exitcode})


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # SGLang wants a NUMA node for each rank, unless it is told where they run.
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "{0}|{0}".format(min(os.sched_getaffinity(0)))
    # With several ranks it would use NCCL, if it could load it.
    os.environ["SGLANG_NCCL_SO_PATH"] = os.devnull
    # Importing SGLang takes most of an engine's start, so it is done once and the rest are forks.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    import sglang.srt.entrypoints.engine
    import sglang.srt.models.registry  # noqa: F401

    torch.compiler.set_stance("force_eager")  # Compiling Gemma's norms would take minutes.
    stand_in_for_the_gpu()
    stand_in_for_window_attention()
    keep_attention_latent()
    stand_in_for_the_convolution()
    stand_in_for_a_trainer()
    engines = {}
    # Each line has an engine's number and an order. An engine's first order is its arguments.
    for number, order in map(json.loads, os.fdopen(os.dup(0))):
        if number in engines:
            engines[number][1].send_bytes(json.dumps(order).encode())
        else:
            ours, theirs = multiprocessing.Pipe()
            engines[number] = multiprocessing.Process(target=serve, args=(order, theirs)), ours
            engines[number][0].start()
        print(reply_of(*engines[number]), file=replies, flush=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # The test has gone, and no engine may outlive it.


if __name__ == "__main__":
    main()
