"""What a signal does to the open requests of a server that is paced, and has a short drain."""

import openai
import pytest

from harness.serving import paced
from harness.serving.server import living, wait_until


def assert_a_signal_drains(server, number):
    expected = server.complete([5, 6], 5).choices[0].token_ids
    paced.set_shortest_step(server, 0.2)
    brief, endless = (server.complete([5, 6], length, stream=True) for length in (5, 200))
    family = server.descendants()
    server.process.send_signal(number)
    assert [token for chunk in brief for token in chunk.choices[0].token_ids] == expected
    with pytest.raises(openai.APIError, match="shutting down"):
        list(endless)
    server.process.wait(90)
    wait_until(lambda: not living(family), 30)
