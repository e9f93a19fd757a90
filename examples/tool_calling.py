"""Has the model call a function, and then answer from its result."""

import json
import os

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
model = client.models.list().data[0].id


def get_temperature(city):
    return {"Oslo": "4 degrees", "Cairo": "31 degrees"}[city]


parameters = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Cairo"]}},
    "required": ["city"],
}
tools = [{"type": "function", "function": {"name": "get_temperature", "parameters": parameters}}]
messages = [{"role": "user", "content": "How warm is it in Oslo?"}]
settings = {"model": model, "tools": tools, "temperature": 0, "max_tokens": 60}

# A larger model decides by itself whether to call. A very small one must be told to.
calling = (
    client.chat.completions.create(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **settings
    )
    .choices[0]
    .message
)
[call] = calling.tool_calls
result = get_temperature(**json.loads(call.function.arguments))
print(f"{call.function.name}({call.function.arguments}) gave {result}")

messages += [calling, {"role": "tool", "tool_call_id": call.id, "content": result}]
answer = client.chat.completions.create(messages=messages, tool_choice="none", **settings)
print(answer.choices[0].message.content)
