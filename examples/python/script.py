"""Answers some prompts, with no server to start first: python examples/python/script.py"""

from rayloom import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
prompts = ["The capital of France is", "The opposite of hot is"]
for output in llm.generate(prompts, SamplingParams(temperature=0, stop=[".", ","])):
    print(output.prompt + output.outputs[0].text)
