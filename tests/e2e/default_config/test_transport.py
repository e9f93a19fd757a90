import pytest

from harness.serving.server import wait_until


def test_it_runs_behind_haproxy(server):
    ports = {
        connection.laddr.port
        for process in server.descendants("bin/haproxy")
        for connection in process.net_connections()
    }
    assert server.port in ports
    assert "slower path" not in server.log


def test_no_pool_process_has_loaded_torch(server):
    server.complete("Hello", 2)

    def has_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    replica_and_actor = server.descendants("Postprocess")
    assert [has_torch(process) for process in replica_and_actor] == [False, False]
    assert [has_torch(process) for process in server.descendants("EngineActor")] == [True]


def test_replicas_and_actors_are_forks_of_two_templates(server):
    def parents(*titles):
        return {process.parent() for title in titles for process in server.descendants(title)}

    [with_ray] = parents("rayloom:Engine", "Postprocess", "ray::ServeController", "ray::Ledger")
    [with_torch] = parents("rayloom:Ingress", "ray::EngineActor")
    assert with_torch.parent() == with_ray
    assert set(server.descendants("preload.py")) == {with_ray, with_torch}


def test_a_busy_steps_batch_is_read_in_place_from_the_store_and_freed(server):
    seen = server.ask_probe("busy_step")
    assert seen == {"rows": 100, "copied": False, "objects_while_held": 1, "objects_after": 0}


def test_only_busy_steps_use_the_store_and_they_leave_nothing_in_it(server):
    objects, stored = server.ask_probe("stored_objects"), server.total("stored_batches")
    server.complete("Hello", 5)
    assert server.total("stored_batches") == stored
    assert server.complete("Hello", 5, n=100, temperature=1).usage.completion_tokens == 500
    assert 1 <= server.total("stored_batches") - stored <= 5
    wait_until(lambda: server.ask_probe("stored_objects") == objects, seconds=20)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "reached"),
    [
        ({"prompt": "Hello"}, "generated_tokens"),
        ({"prompt": list(range(100, 7000))}, "prefilled_tokens"),
        ({"prompt": "Hello", "n": 300}, "waiting"),
    ],
    ids=["decoding", "in prefill", "queued"],
)
def test_a_disconnect_aborts_the_request(server, stream, fields, reached):
    body = fields | {"max_tokens": 1000, "ignore_eos": True, "stream": stream}
    before, generated = server.total(reached), server.total("generated_tokens")
    connection = server.begin(body)
    wait_until(lambda: server.total(reached) > before)
    connection.close()
    server.wait_until_idle()
    assert server.total("generated_tokens") - generated < 200 * min(fields.get("n", 1), 128)
    if reached == "prefilled_tokens":
        assert server.total("generated_tokens") == generated
