"""Asks the recommender of `train.py` for items, and takes one of them out of stock.

python examples/recommender/recommend.py [FOLDER]
"""

import csv
import json
import os
import sys
from pathlib import Path

import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM

BEAMS = 20

folder = Path(sys.argv[1] if sys.argv[1:] else "recommender")
sessions = json.loads((folder / "sessions.json").read_text())
client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
model = client.models.list().data[0].id


def recommend(history: list[int], **limits: object) -> list[str]:
    """Best first. A choice has several items if they share its code."""
    reply = client.completions.create(
        model=model,
        prompt=history,
        n=BEAMS,
        extra_body={
            "use_beam_search": True,
            "structured_outputs": {"catalogue": "products", **limits},
        },
    )
    return [item for choice in reply.choices for item in choice.item_ids]


def update(**change: object) -> None:
    client.post("/update_catalogue", cast_to=object, body={"name": "products", **change})


history, seen = sessions[0]["history"], sessions[0]["seen"]
print("After", *seen)
print("Top items:", *(top := recommend(history, exclude=seen))[:5])
print("Top toys:", *recommend(history, subset="toys")[:5])
update(remove=[top[0]])
print(f"Without {top[0]}:", *recommend(history, exclude=seen)[:5])
update(reload=True)

# The same search in transformers, as a check.
items_of: dict[tuple[int, ...], list[str]] = {}
with (folder / "products.csv").open() as file:
    for row in csv.DictReader(file):
        items_of.setdefault(tuple(map(int, row["tokens"].split())), []).append(row["item_id"])
next_tokens: dict[tuple[int, ...], set[int]] = {}
for code in items_of:
    for level, token in enumerate(code):
        next_tokens.setdefault(code[:level], set()).add(token)
reference = AutoModelForCausalLM.from_pretrained(folder / "model")


def recommend_in_transformers(history: list[int]) -> list[str]:
    def allowed(_: int, tokens: torch.Tensor) -> list[int]:
        # While there are fewer prefixes than beams, the spare beams hold any tokens.
        return list(next_tokens.get(tuple(tokens[len(history) :].tolist()), [0]))

    beams = reference.generate(
        torch.tensor([history]),
        num_beams=BEAMS,
        num_return_sequences=BEAMS,
        max_new_tokens=3,
        prefix_allowed_tokens_fn=allowed,
    )
    return [item for code in beams[:, -3:].tolist() for item in items_of[tuple(code)]]


for name, search in (("Rayloom", recommend), ("transformers", recommend_in_transformers)):
    hits = sum(session["next"] in search(session["history"]) for session in sessions)
    print(f"Recall of {name}, with {BEAMS} beams: {hits / len(sessions):.3f}")
