"""Two `rayloom serve`s on one machine, started at the same moment."""

import signal

import pytest

from harness.serving import paced
from harness.serving.server import BIN, Server, living


@pytest.mark.long
def test_two_servers_answer_at_once_and_stopping_one_leaves_the_other(small_model):
    expected = small_model.greedy([5, 6], 300)

    def tokens(stream):
        return [token for chunk in stream for token in chunk.choices[0].token_ids]

    with Server() as first, Server() as second:
        for server, name in ((first, "first"), (second, "second")):
            server.run_in_every_process(paced)
            # As for a user, both keep their sessions in Ray's one folder.
            server.environment["RAY_TMPDIR"] = str(first.home)
            flags = f"--device cpu --dtype float32 --served-model-name {name} --port {server.port}"
            server.launch(BIN / "rayloom", "serve", small_model.name, *flags.split())
        for server, name in ((first, "first"), (second, "second")):
            server.wait_until_healthy()
            assert {server.complete([5], 1).model for _ in range(10)} == {name}
        assert first.listening().keys().isdisjoint(second.listening())
        streams = [server.complete([5, 6], 300, stream=True) for server in (first, second)]
        assert list(map(tokens, streams)) == [expected] * 2

        paced.set_shortest_step(first, 0.05)
        stream = second.complete([5, 6], 300, stream=True)
        of_first, of_second = first.descendants(), second.descendants("ray::")
        first.process.send_signal(signal.SIGTERM)
        assert (first.process.wait(60), living(of_first)) == (0, [])
        assert tokens(stream) == expected
        assert len(living(of_second)) == len(of_second)
        assert second.complete([5, 6], 9).choices[0].token_ids == expected[:9]
        assert [word for word in ("WARNING", "ERROR") if word in first.log + second.log] == []
