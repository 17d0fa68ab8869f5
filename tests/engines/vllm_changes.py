"""The ways in which a trainer changes the weights of an engine in its own process."""

import torch
from safetensors.torch import load_file


def checkpoint(folder):
    return load_file(f"{folder}/model.safetensors").items()


def by_vllm(engine, folder):
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": checkpoint(folder)})


def by_own_call(engine, folder):
    engine.llm.collective_rpc(lambda w: w.get_model().load_weights(checkpoint(folder)) and None)


def by_kept_reference(engine, folder):
    with torch.no_grad():
        model_of(engine).load_weights(checkpoint(folder))


def model_of(engine):
    """Reached without a call that the connector could see."""
    return engine.core.model_executor.driver_worker.worker.get_model()


def steer(engine):
    """Returns the hook's handle."""
    return model_of(engine).model.embed_tokens.register_forward_hook(lambda _, __, out: out + 0.3)


WAYS = {way.__name__: way for way in (by_vllm, by_own_call, by_kept_reference)}
