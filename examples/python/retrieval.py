"""A Serve app that looks up a note and answers from it: python examples/python/retrieval.py

To keep it running, use `serve run retrieval:app` in this folder, and then:

    curl -N 'http://127.0.0.1:8000/?question=When+does+the+mill+open'
"""

import numpy as np
from ray import serve
from starlette.responses import StreamingResponse

import rayloom

NOTES = [
    "The mill opens at seven in the morning.",
    "The blue wool is kept in the attic.",
    "A shuttle carries the weft across the warp.",
]
MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PARAMS = rayloom.SamplingParams(
    temperature=0, max_tokens=40, output_kind=rayloom.RequestOutputKind.DELTA
)


@serve.deployment(max_ongoing_requests=100)
class Librarian:
    async def __init__(self, handle):
        # Each call goes to the first of the models that can answer it.
        self.llm = rayloom.connect(handle).aio
        self.vectors = await self.embed(NOTES)

    async def embed(self, texts):
        return np.array([one.outputs.embedding for one in await self.llm.embed(texts)])

    async def answer(self, question):
        [vector] = await self.embed(question)
        note = NOTES[np.argmax(self.vectors @ vector)]
        chat = [{"role": "user", "content": f"{note}\n\nAnswer in one sentence: {question}"}]
        async for output in self.llm.stream(chat, PARAMS):
            yield output.outputs[0].text

    async def __call__(self, request):
        """If the client leaves, Serve cancels this, and that frees the engine."""
        return StreamingResponse(self.answer(request.query_params["question"]))


app = Librarian.bind(rayloom.bind(models=MODELS, max_model_len=256))

if __name__ == "__main__":
    serve.start(proxy_location="Disabled")  # This run needs no HTTP.
    librarian = serve.run(app).options(stream=True)
    print("".join(librarian.answer.remote("Where is the blue wool kept?")))
