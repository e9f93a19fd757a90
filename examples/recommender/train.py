"""Trains a tiny recommender on generated shopping sessions, in about a minute on two cores.

    python examples/recommender/train.py [FOLDER]

The model has no text. It reads and writes each item as a code of three token ids: the item's
department, its shelf, and its place on that shelf. `recommend.py` then asks a server for items.
"""

import csv
import json
import random
import shlex
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

DEPARTMENTS = ["books", "garden", "kitchen", "music", "office", "sport", "tools", "toys"]
SHELVES = PLACES = 16
ITEMS, SESSION_ITEMS, STEPS = 1000, 6, 400

folder = Path(sys.argv[1] if sys.argv[1:] else "recommender").resolve()
random.seed(0)
torch.manual_seed(0)

# Each level of a code has token ids of its own. Two items may get the same code.
first_shelf, first_place = len(DEPARTMENTS), len(DEPARTMENTS) + SHELVES
levels = (
    range(first_shelf),
    range(first_shelf, first_place),
    range(first_place, first_place + PLACES),
)
codes = {f"sku-{number}": tuple(map(random.choice, levels)) for number in range(ITEMS)}
shelves: dict[tuple[int, ...], list[str]] = {}
for item, code in codes.items():
    shelves.setdefault(code[:2], []).append(item)
related = {shelf: random.sample(sorted(shelves), 2) for shelf in shelves}


def make_session() -> list[str]:
    """Shoppers mostly go on to a related shelf."""
    session = [random.choice(list(codes))]
    while len(session) < SESSION_ITEMS:
        choices = related[codes[session[-1]][:2]] if random.random() < 0.9 else list(shelves)
        session.append(random.choice(shelves[random.choice(choices)]))
    return session


def tokens_of(session: list[str]) -> list[int]:
    return [token for item in session for token in codes[item]]


model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=first_place + PLACES,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=128,
        bos_token_id=None,
        eos_token_id=None,
    )
)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for step in range(1, STEPS + 1):
    batch = torch.tensor([tokens_of(make_session()) for _ in range(64)])
    loss = model(batch, labels=batch).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step} of {STEPS}: loss {loss.item():.2f}")
model.save_pretrained(folder / "model")

with (folder / "products.csv").open("w", newline="") as file:
    rows = ([item, " ".join(map(str, code)), DEPARTMENTS[code[0]]] for item, code in codes.items())
    csv.writer(file).writerows([["item_id", "tokens", "category"], *rows])
unseen = [make_session() for _ in range(200)]
sessions = [{"history": tokens_of(one[:-1]), "seen": one[:-1], "next": one[-1]} for one in unseen]
(folder / "sessions.json").write_text(json.dumps(sessions))

catalogues = {"products": {"path": str(folder / "products.csv"), "updatable": True}}
command = ["rayloom", "serve", str(folder / "model"), "--skip-tokenizer-init", "--dtype", "float32"]
print("Now serve it:", shlex.join([*command, "--catalogues", json.dumps(catalogues)]), sep="\n")
