"""One run of `perf.library generate`. It is the same for both packages but for the import."""

import importlib
import json
import os
import random
import sys
import time

WORDS = "the a loom weaves wool silk into cloth while rain falls on old mill by river and town"

if __name__ == "__main__":
    package, model, count = importlib.import_module(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    params = package.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    llm = package.LLM(model, max_model_len=2048, dtype="float32")
    llm.generate("The capital of France is", params)
    figures = {"s to the first result": time.time() - float(os.environ["BEGAN_AT"])}

    chance, words = random.Random(0), WORDS.split()
    prompts = [" ".join(chance.choices(words, k=chance.randint(4, 10))) for _ in range(count)]
    began = time.monotonic()
    outputs = llm.generate(prompts, params)
    figures["prompts/s"] = count / (time.monotonic() - began)
    assert [len(one.outputs[0].token_ids) for one in outputs] == [8] * count
    print("figures", json.dumps(figures))
