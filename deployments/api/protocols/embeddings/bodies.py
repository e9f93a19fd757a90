"""Its body."""

from typing import Literal

from pydantic import Field

from deployments.api.errors import invalid
from deployments.api.protocols.body import Body
from deployments.api.protocols.embeddings.replies import EmbeddingReply
from deployments.api.replies.reply import Heading
from deployments.api.requests.inputs import Prompts, PromptsField
from deployments.api.requests.kinds import EmbeddingRequest
from deployments.api.requests.sampling import Priority
from deployments.transport.job import EmbeddingJob


class EmbeddingBody(Body):
    # vLLM has these.
    unsupported = {  # noqa: RUF012 - `Body` declares it a class variable
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "messages": (),
        "normalize": (),
        "use_activation": (),
    }

    input: PromptsField
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "right"
    priority: Priority = 0

    def request(self) -> EmbeddingRequest:
        if self.truncate_prompt_tokens == 0:
            raise invalid("truncate_prompt_tokens", "must be -1, or at least 1")
        return EmbeddingRequest(
            source=Prompts.read("input", self.input, self.add_special_tokens),
            dimensions=self.dimensions,
            truncate_to=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            priority=self.priority,
        )

    def reply(self, heading: Heading, made: EmbeddingJob) -> EmbeddingReply:
        return EmbeddingReply(heading, made, in_base64=self.encoding_format == "base64")
