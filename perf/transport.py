"""Ingress, pool and transport behind a model that does no work: python -m perf.transport"""

import shutil
from statistics import median

import yaml

from harness.serving.server import BIN, Server
from perf import idle_model
from perf.measuring import measure

USERS, ROUNDS = 256, 3


def rates(server: Server, scale: int) -> tuple[float, float]:
    measure(server, USERS, USERS, 32, 16)
    short = (measure(server, USERS, 1024 * scale, 32, 16) for _ in range(ROUNDS))
    long = (measure(server, USERS, USERS * scale, 32, 200) for _ in range(ROUNDS))
    return median(one["request_throughput"] for one in short), median(
        one["output_throughput"] for one in long
    )


def chat_rate(server: Server) -> float:
    flags = "--temperature 0 --backend openai-chat"
    runs = (measure(server, USERS, 4096, 64, 16, flags) for _ in range(ROUNDS))
    return median(one["request_throughput"] for one in runs)


def start_plain(server: Server) -> None:
    config = {"http_options": {"host": "127.0.0.1", "port": server.port}}
    config["applications"] = [{"import_path": "perf.plain_app:app"}]
    (file := server.home / "plain.yaml").write_text(yaml.safe_dump(config))
    server.launch(BIN / "serve", "run", file)
    server.wait_until_healthy()


def start_idle(server: Server) -> None:
    shutil.copy(idle_model.__file__, server.home / "sitecustomize.py")
    server.environment["PYTHONPATH"] = str(server.home)
    server.serve_run(
        load_format="dummy", max_num_seqs=512, max_num_batched_tokens=8192, engine_threads=1
    )


def main() -> None:
    with Server(show_log=False) as server:
        start_plain(server)
        plain = rates(server, scale=1)
    with Server(show_log=False) as server:
        start_idle(server)
        for name, ours, theirs in zip(
            ("requests/s", "tokens/s"), rates(server, 4), plain, strict=True
        ):
            print(f"{name}: {ours:,.0f}, plain app {theirs:,.0f}, {ours / theirs:.2f} times")
        print(f"chats/s: {chat_rate(server):,.0f}")
        for users in (1, 8, 64, 512, 2048):
            result = measure(server, users, max(2 * users, 256), 32, 200)
            rate, first = result["output_throughput"], result["median_ttft_ms"]
            print(f"{users} users: {rate:,.0f} tokens/s, first token in {first:.0f} ms")


if __name__ == "__main__":
    main()
