"""Teaches a model to answer with a capital's name and nothing else, by reinforcement learning.

Treadle samples the answers, PEFT trains a LoRA adapter on them, and Treadle samples the next ones with that adapter.
It needs torch, transformers and peft.

python examples/train_lora.py [STEPS]
"""

import random
import sys
import tempfile

import peft
import torch
import transformers

from treadle import LLM, SamplingParams
from treadle.lora.request import LoRARequest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPERATURE = 0.9
CAPITALS = {
    "China": "Beijing",
    "Egypt": "Cairo",
    "France": "Paris",
    "Germany": "Berlin",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Russia": "Moscow",
    "Spain": "Madrid",
}


def reward(answer, capital):
    """The share of the answer that is the right name."""
    return len(capital) / len(answer) if capital in answer else 0.0


def learn_from(policy, result, rewards):
    """Adds the gradient of one prompt's answers. Returns how far the two sides' log-probabilities are apart."""
    answers = [torch.tensor(each.token_ids) for each in result.outputs]
    padded = torch.nn.utils.rnn.pad_sequence(answers, batch_first=True)
    is_real = torch.arange(padded.shape[1]) < torch.tensor([len(each) for each in answers])[:, None]
    prompts = torch.tensor(result.prompt_token_ids).expand(len(answers), -1)
    logits = policy(torch.cat([prompts, padded[:, :-1]], 1), logits_to_keep=padded.shape[1]).logits
    trained = (logits / TEMPERATURE).log_softmax(2).gather(2, padded[:, :, None])[:, :, 0][is_real]
    sampled = [
        at[token].logprob for each in result.outputs for token, at in zip(each.token_ids, each.logprobs, strict=True)
    ]
    log_ratios = trained - torch.tensor(sampled)

    # As in GRPO, an answer counts by how it compares with the others to the same prompt.
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    (-log_ratios.exp() * advantages[:, None].expand_as(padded)[is_real]).mean().backward()
    return log_ratios.abs().max().item()


random.seed(0)
torch.manual_seed(0)
llm = LLM(MODEL, dtype="float32", enable_lora=True, logprobs_mode="processed_logprobs", seed=0)
params = SamplingParams(n=8, temperature=TEMPERATURE, max_tokens=10, logprobs=0)
base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
policy = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
optimizer = torch.optim.Adam([each for each in policy.parameters() if each.requires_grad], lr=5e-4)

adapter = None
with tempfile.TemporaryDirectory() as folder:
    for step in range(1, 1 + (int(sys.argv[1]) if len(sys.argv) > 1 else 24)):
        countries = random.sample(list(CAPITALS), 2)
        system = {"role": "system", "content": "Be brief."}
        chats = [[system, {"role": "user", "content": f"Capital of {country}?"}] for country in countries]
        results = llm.chat(chats, params, use_tqdm=False, lora_request=adapter)

        rewards = torch.tensor(
            [
                [reward(each.text, CAPITALS[country]) for each in result.outputs]
                for country, result in zip(countries, results, strict=True)
            ]
        )
        gap = max(learn_from(policy, *group) for group in zip(results, rewards, strict=True))
        optimizer.step()
        optimizer.zero_grad()

        policy.save_pretrained(f"{folder}/{step}", save_embedding_layers=False)
        adapter = LoRARequest("policy", step, f"{folder}/{step}")
        print(f"step {step:2}  reward {rewards.mean():.2f}  gap {gap:.0e}  {results[0].outputs[0].text!r}", flush=True)
