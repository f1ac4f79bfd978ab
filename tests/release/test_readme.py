"""The README's Python runs as it is printed, but for its address and its model."""

import re
from pathlib import Path

import openai
import peft
import pytest
import transformers

from rollpool import Prompt
from tests.support import models
from tests.support.stack import start_stack

pytestmark = pytest.mark.slow

README = (Path(__file__).parents[2] / "README.md").read_text()
ADDRESS, MODEL = "127.0.0.1:7400", "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOP, AGENT = re.findall(r"^```python\n(.*?)^```", README, re.MULTILINE | re.DOTALL)


def what_the_reader_brings(base_model, trained):
    def train(model, arrays):
        trained.append(arrays)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 1e-3

    async def run_agent(question, env):
        place = {"base_url": env["OPENAI_BASE_URL"], "api_key": env["OPENAI_API_KEY"]}
        async with openai.AsyncOpenAI(**place) as api:
            messages = [{"role": "user", "content": question}]
            answer = await api.chat.completions.create(model="any", messages=messages)
        return sum(map(ord, answer.choices[0].message.content))

    base = transformers.AutoModelForCausalLM.from_pretrained(base_model)
    return {
        "model": peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj"])),
        "prompts": [[20 + number, 30, 40] for number in range(12)],
        "prompt_token_ids": [20, 30, 40],
        "tasks": [Prompt(data=f"Name {number} things.") for number in range(4)],
        "reward": lambda prompt, sequence: sequence.index,
        "train": train,
        "run_agent": run_agent,
    }


def run_examples(address, base_model, client):
    trained = []
    names = what_the_reader_brings(base_model, trained)
    exec(LOOP.replace(ADDRESS, address).replace(MODEL, base_model), names)
    assert [len(arrays["token_ids"]) for arrays in trained] == [32, 32, 32]
    assert len(names["sequence"].logprobs) == len(names["sequence"].token_ids) > 0
    assert [span.revision for span in names["sequence"].spans] == ["step-3"]

    names["job"] = client.get_job("math")
    exec(AGENT, names)
    [group] = names["rollouts"].next_batch(1).groups
    assert [len(turns) for turns in group.turns] == [1] * 8


def test_the_training_loop_and_the_agent(tmp_path):
    with start_stack(tmp_path) as stack, stack.client() as client:
        stack.add_gateway()
        run_examples(stack.address, str(models.tiny_model()), client)
