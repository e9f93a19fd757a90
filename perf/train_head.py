"""Trains an EAGLE-3 head on a small model's own answers: python -m perf.train_head FOLDER

It takes about ten minutes on one core. That is enough to measure with, and far too little to serve.
None of its prompts is among those of `perf.speculation`.
"""

import argparse
import random
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.models.heads import Eagle3
from harness.models.text import SMOLLM

TASKS = (
    "Explain {} in simple words.|Give me some advice about {}.|Write a letter to a friend about {}."
    "|What should I know about {}?|Why do people care about {}?|Tell me the history of {}."
    "|List five facts about {}.|What is the best way to learn about {}?|Compare two kinds of {}."
    "|How would you describe {} to a visitor?|Write a short story about {}."
)
TOPICS = (
    "gardening,volcanoes,sleep,chess,ancient Egypt,Paris,saving money,electric cars,dogs,baking,"
    "Python functions,databases,public speaking,the Moon,rivers,jazz,running,vaccines,Tokyo,trains,"
    "the printing press,gravity,teamwork,moving house,camping,elections,bees,coffee,the Vikings,"
    "sorting algorithms,photography,a first job,birthdays,aeroplanes,museums,the weather,exams"
)
ANSWER_TOKENS, ANSWERS_AT_ONCE, ANSWERS_IN_A_BATCH = 100, 64, 4


class Answer(NamedTuple):
    """Each row has the token that follows it, its three hidden states, and its final one."""

    following: Tensor
    states: Tensor
    final: Tensor
    first_answer_row: int


@torch.no_grad()
def answer(model, tokenizer, questions: list[str], layer_ids: list[int]) -> list[Answer]:
    chats = [[{"role": "user", "content": one}] for one in questions]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    wanted = {"output_hidden_states": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False, **wanted)
    *states, final = (
        torch.cat([step[index] for step in output.hidden_states], dim=1)
        for index in (*layer_ids, -1)
    )
    states, start, answers = torch.cat(states, dim=2), inputs.input_ids.shape[1], []
    for row, tokens in enumerate(output.sequences):
        padding = int((inputs.attention_mask[row] == 0).sum())
        ends = (tokens[start:] == tokenizer.eos_token_id).nonzero()
        rows = slice(padding, start + int(ends[0]) if len(ends) else len(tokens) - 1)
        parts = tokens[1:][rows], states[row, rows], final[row, rows]
        answers.append(Answer(*parts, first_answer_row=start - 1 - padding))
    return answers


def score(model, head: Eagle3, batch: list[Answer], depths: int) -> tuple[Tensor, float]:
    """The loss against the model's own distribution, and how often the first draft is right."""
    following, states, final = (
        torch.nn.utils.rnn.pad_sequence([one[part] for one in batch], batch_first=True)
        for part in range(3)
    )
    rows = torch.arange(following.shape[1])
    counts = torch.stack([(one.first_answer_row < rows) & (rows < len(one.final)) for one in batch])
    truth = final[counts] @ model.lm_head.weight[head.t2d].T
    embeddings, features, loss = model.get_input_embeddings()(following), head.fc(states), 0
    for depth in range(depths):
        # Row p predicts what the model does at p + 1, and gives that row its features.
        features = head(embeddings, features).roll(1, dims=1)
        logits = head.logits(features[counts])
        loss += cross_entropy(logits, (2 * truth).softmax(1)) / (1 + depth)
        if not depth:
            drafted = head.t2d.nonzero()[logits.argmax(1), 0]
    return loss, float((drafted == following[counts]).float().mean())


def train(model, head: Eagle3, answers: list[Answer], seconds: float) -> None:
    matrices = [one for one in head.parameters() if one.dim() == 2 and one.requires_grad]
    optimizer = torch.optim.AdamW(matrices, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    began, step = time.process_time(), 0
    while (done := (time.process_time() - began) / seconds) < 1:
        step += 1
        optimizer.param_groups[0]["lr"] = 1.5e-3 * min(step / 20, 1, 1.5 * (1 - done))
        loss, right = score(
            model, head, random.sample(answers, ANSWERS_IN_A_BATCH), 1 + step % 3 // 2
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(matrices, 1.0)
        optimizer.step()
        head.zero_grad()
        if not step % 50:
            print(f"step {step}: {right:.0%} right", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--minutes", type=float, default=10, help="Of processor time.")
    options = parser.parse_args()
    random.seed(0), torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    layer_ids = [(model.config.num_hidden_layers - 1) * third // 3 for third in (1, 2, 3)]
    questions = [task.format(topic) for task in TASKS.split("|") for topic in TOPICS.split(",")]
    random.shuffle(questions)
    answers = []
    while questions and time.process_time() < 30 * options.minutes:
        answers += answer(model, tokenizer, questions[:ANSWERS_AT_ONCE], layer_ids)
        del questions[:ANSWERS_AT_ONCE]
        print(f"{len(answers)} answers after {time.process_time():.0f} s", flush=True)

    # A few of a model's channels are far larger than the rest. The scales go into `fc` at the end.
    scales = torch.cat([one.states[1:] for one in answers]).square().mean(0).rsqrt()
    answers = [one._replace(states=one.states * scales) for one in answers]
    head = Eagle3(model.config, torch.cat([one.following for one in answers]).unique(), layer_ids)
    head.lm_head.requires_grad_(False).weight.copy_(model.lm_head.weight[head.t2d])
    train(model, head, answers[16:], 60 * options.minutes - time.process_time())
    with torch.no_grad():
        print(
            f"On answers that it has not seen: {score(model, head, answers[:16], 1)[1]:.0%} right"
        )
        head.fc.weight *= scales
    head.bfloat16().save(options.folder)


if __name__ == "__main__":
    main()
