"""Gets an answer that is sure to fit a Pydantic model."""

import os
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
model = client.models.list().data[0].id


class Capital(BaseModel):
    city: str = Field(max_length=20)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


reply = client.chat.completions.parse(
    model=model,
    messages=[{"role": "user", "content": "What is the capital of France? Answer in JSON."}],
    response_format=Capital,
    temperature=0,
)
print(repr(reply.choices[0].message.parsed))
