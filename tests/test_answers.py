"""A kept answer is given only to the question that it was worked out for."""

from itertools import count

import torch

from harness.models import answers


def test_an_answer_is_worked_out_again_only_for_other_inputs_or_libraries(tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "FOLDER", tmp_path)
    calls = count()

    def ask(pixels):
        return answers.remembered({"pixels": pixels}, lambda: next(calls))

    inputs = [torch.zeros(2, 3), torch.zeros(2, 3), torch.zeros(3, 2), torch.ones(2, 3)]
    assert list(map(ask, inputs)) == [0, 0, 1, 2]
    monkeypatch.setattr(answers.transformers, "__version__", "another")
    assert ask(inputs[0]) == 3


def test_a_fingerprint_follows_the_files_and_not_the_folder(tmp_path):
    def fingerprint(folder, weights):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "model.safetensors").write_bytes(weights)
        return answers.model_fingerprint(tmp_path / folder)

    assert fingerprint("a", b"same") == fingerprint("b", b"same") != fingerprint("c", b"other")
