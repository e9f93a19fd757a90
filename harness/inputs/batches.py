"""Files for `rayloom run-batch`, and runs of it that are cut short."""

import json
import subprocess

from harness.serving.server import BIN, wait_until


def line(custom_id, url="/v1/completions", **body):
    fields = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(fields, ensure_ascii=False).encode() + b"\n"


def results_in(file):
    return list(map(json.loads, file.read_bytes().splitlines()))


def command(source, output, *flags):
    return [BIN / "rayloom", "run-batch", "-i", source, "-o", output, *flags]


def wait_for_results(run, output, count):
    def has_them():
        return output.exists() and output.read_bytes().count(b"\n") >= count

    wait_until(lambda: run.poll() is not None or has_them(), seconds=300)


def run_until(arguments, output, results, signal_number, **options):
    """Signals the run once the output has so many lines. Returns its status and what it said."""
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, **options) as run:
        wait_for_results(run, output, results)
        run.send_signal(signal_number)
        said = run.communicate(timeout=60)[1]
    return run.returncode, said


def mixed_batch(file, count):
    """Completions for the tiny model, and embeddings for all-MiniLM-L6-v2."""

    def numbered(number):
        if number % 5:
            return line(
                number,
                prompt=[5 + number % 9],
                max_tokens=4,
                temperature=0,
                return_token_ids=True,
                ignore_eos=True,
            )
        return line(number, "/v1/embeddings", input=f"Text {number}")

    file.write_bytes(b"".join(map(numbered, range(count))))


def assert_whole(output, count, small_model):
    results = sorted(results_in(output), key=lambda one: one["custom_id"])
    assert [(one["custom_id"], one["response"]["status_code"]) for one in results] == [
        (number, 200) for number in range(count)
    ]
    expected = [small_model.greedy([5 + number], 4) for number in range(9)]
    for number, body in enumerate(one["response"]["body"] for one in results):
        if number % 5:
            assert body["choices"][0]["token_ids"] == expected[number % 9]
        else:
            assert len(body["data"][0]["embedding"]) == 384
