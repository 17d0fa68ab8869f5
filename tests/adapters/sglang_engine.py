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

import msgspec
import torch


def stand_in_for_the_gpu():
    from sglang.srt.managers import cache_controller
    from sglang.srt.mem_cache.pool_host import common
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

    def pairs(pool):
        hosts = pool.k_data_refs + pool.v_data_refs
        return list(zip(hosts, pool.device_k_buffers + pool.device_v_buffers, strict=True))

    def backup(pool, _device_pool, host_indices, device_indices, *_, **__):
        for host, device in pairs(pool):
            host[host_indices] = device[device_indices]

    def load(pool, _device_pool, host_indices, device_indices, layer_id, *_, **__):
        for host, device in pairs(pool)[layer_id :: pool.layer_num]:
            device[device_indices] = host[host_indices]

    def pageable(create):
        return lambda *arguments, pin_memory=False, **options: create(*arguments, **options)

    torch.tensor, torch.zeros = pageable(torch.tensor), pageable(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor
    MHATokenToKVPoolHost.backup_from_device_all_layer = backup
    MHATokenToKVPoolHost.load_to_device_per_layer = load
    common._cuda_host_register = lambda *_, **__: None
    cache_controller.async_h2d_tensor = lambda tensor, **_: tensor
    torch.cpu.Stream.wait_event = lambda *_: None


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
    from kvcached.connectors.sglang import _safe_messages, _scope, _watch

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

    stand_in_for_the_gpu()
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
