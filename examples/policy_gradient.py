"""Teaches a small model to add, by policy gradient. It runs on two cores in a few minutes.

Lockstep samples the answers, and transformers computes the gradients. Two runs with one seed end
with the same weights, bit for bit, whatever --ranks is.

    python examples/policy_gradient.py
"""

import argparse
import hashlib
import random
import re

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

import lockstep

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "2 + 2 = 4\n{} + {} ="
QUESTIONS, ANSWERS_EACH, ANSWER_TOKENS = 8, 4, 4
LEARNING_RATE = 1e-5

# A prompt's tokens, an answer's tokens, and how much better it was than the prompt's other answers.
Rollout = tuple[list[int], list[int], float]


def reward(answer: str, total: int) -> float:
    number = re.match(r"\s*(\d+)", answer)
    return float(number is not None and int(number[1]) == total)


def sample(llm: lockstep.LLM, rng: random.Random) -> tuple[list[Rollout], float]:
    """Return the rollouts to learn from, and the mean reward of all."""
    pairs = [(rng.randint(10, 40), rng.randint(2, 9)) for _ in range(QUESTIONS)]
    params = lockstep.SamplingParams(n=ANSWERS_EACH, max_tokens=ANSWER_TOKENS)
    results = llm.generate([PROMPT.format(*pair) for pair in pairs], params, use_tqdm=False)
    rollouts, means = [], []
    for pair, result in zip(pairs, results, strict=True):
        rewards = [reward(output.text, sum(pair)) for output in result.outputs]
        means.append(mean := sum(rewards) / ANSWERS_EACH)
        rollouts += [
            (result.prompt_token_ids, output.token_ids, own - mean)
            for output, own in zip(result.outputs, rewards, strict=True)
            if own != mean
        ]
    return rollouts, sum(means) / QUESTIONS


def loss(model: PreTrainedModel, rollouts: list[Rollout]) -> torch.Tensor:
    """Return minus the answers' log-probabilities, weighted by their advantages."""
    length = max(len(prompt) + len(answer) for prompt, answer, _ in rollouts)
    tokens, weights = torch.zeros(len(rollouts), length).long(), torch.zeros(len(rollouts), length)
    for row, (prompt, answer, advantage) in enumerate(rollouts):
        end = len(prompt) + len(answer)
        tokens[row, :end] = torch.tensor(prompt + answer)
        weights[row, len(prompt) : end] = advantage
    logprobs = model(tokens[:, :-1]).logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    return -(weights[:, 1:] * logprobs).sum() / (QUESTIONS * ANSWERS_EACH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng = random.Random(args.seed)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True)
    options = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": QUESTIONS * ANSWERS_EACH}
    with lockstep.LLM(MODEL, ranks=args.ranks, seed=args.seed, **options) as llm:
        for step in range(args.steps):
            rollouts, mean_reward = sample(llm, rng)
            if rollouts:
                loss(model, rollouts).backward()
                optimizer.step()
                optimizer.zero_grad()
                llm.update_weights(model.named_parameters())
            digest = hashlib.sha256()
            for parameter in model.parameters():
                digest.update(parameter.detach().numpy())
            weights = digest.hexdigest()[:16]
            print(f"step {step:2}  weights {weights}  reward {mean_reward:.3f}", flush=True)


if __name__ == "__main__":
    main()
