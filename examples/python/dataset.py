"""Answers a column of a dataset with Ray Data: python examples/python/dataset.py

It needs the extra `rayloom[data]`.
"""

import ray

import rayloom

ray.init()
countries = ray.data.from_items([{"country": one} for one in ("France", "Spain", "Japan")])
questions = countries.map(lambda row: row | {"prompt": f"The capital of {row['country']} is"})

with rayloom.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    params = rayloom.SamplingParams(temperature=0, stop=[".", ","])
    for row in rayloom.data.generate(questions, llm, params).iter_rows():
        print(f"{row['country']}:{row['error'] or row['generated_text']}")
