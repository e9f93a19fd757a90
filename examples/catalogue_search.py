"""Ranks the items of a catalogue by how likely the model is to write each one next.

A beam search follows the `n` likeliest answers at once, and `choice` keeps them in the catalogue.
"""

import os

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
model = client.models.list().data[0].id

catalogue = [" umbrella", " ice cream", " oven glove", " alarm clock", " electric fan", " axe"]
reply = client.completions.create(
    model=model,
    prompt="It is raining outside, so I will take an",
    n=3,
    extra_body={
        "use_beam_search": True,
        "length_penalty": 0,
        "structured_outputs": {"choice": catalogue},
    },
)
for choice in reply.choices:
    print(f"{choice.score:.2f}{choice.text}")
