"""Drives the `local` back end in this process, with no server."""

from rollpool.engine.protocol import SamplingParams
from rollpool.engine.sequence import Sequence
from rollpool.engine.settings import EngineSettings

PROMPT = list(range(5, 35))


def backend(model, **settings):
    from rollpool.engine.local.backend import LocalBackend

    return LocalBackend(EngineSettings("local", str(model), **settings))


async def run(local, prompts=(PROMPT,), adapters=None, **params):
    """Samples the prompts side by side, each with its own of `adapters` if they are given."""
    params = SamplingParams(**{"logprobs": 0, "max_tokens": 20, "ignore_eos": True} | params)
    sequences = [
        Sequence(local.model, prompt, params, i, adapter=adapters and adapters[i])
        for i, prompt in enumerate(prompts)
    ]
    for sequence in sequences:
        local.add(sequence)
    while not all(sequence.done for sequence in sequences):
        await local.step(admit=True)
    return sequences


def router_choices(model, tokens):
    """Token by layer by expert, sorted, from the routers' own outputs. A dense layer has zeros."""
    import torch

    chosen, hooks = torch.zeros(len(tokens), len(model.model.layers), 2, dtype=torch.long), []
    for index, layer in enumerate(model.model.layers):
        if router := getattr(layer.mlp, "gate", None) or getattr(layer.mlp, "router", None):

            def note(_, __, output, index=index):
                chosen[:, index] = output[-1]

            hooks.append(router.register_forward_hook(note))
    with torch.no_grad():
        model(input_ids=torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    assert chosen.any()
    return chosen.sort().values.tolist()
