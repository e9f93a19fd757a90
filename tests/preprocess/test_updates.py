import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from harness.models.text import SMOLLM
from preprocess.prompts import PromptEncoder, PromptError
from preprocess.updates import TargetMissing, Update, apply_updates


def plain(tokens, updates):
    """Token by token. None if a target is missing."""
    output, ranges, rest, previous = [], [], list(tokens), None
    for update in updates:
        target = list(update.target)
        stacks = previous and previous.insert and update.insert and previous.target == update.target
        if not stacks:
            while rest[: len(target)] != target:
                if not rest:
                    return None
                output.append(rest.pop(0))
            rest = rest[len(target) :]
            output += target if update.insert else []
        ranges.append([len(output), len(output) + len(update.content)])
        output += update.content.tolist()
        previous = update
    return output + rest, ranges


def ids(tokens):
    return np.array(tokens, np.int32)


# So few different tokens that targets are shared, overlap, and equal their neighbours.
few = st.integers(0, 2)
any_update = st.builds(
    Update,
    st.lists(few, max_size=2).map(tuple),
    st.just(""),
    st.lists(few, max_size=4).map(ids),
    st.booleans(),
)


@settings(max_examples=1500)
@given(st.lists(few, max_size=40), st.lists(any_update, max_size=6))
def test_the_single_pass_equals_a_plain_one(tokens, updates):
    if (expected := plain(tokens, updates)) is None:
        with pytest.raises(TargetMissing):
            apply_updates(ids(tokens), updates)
    else:
        assert tuple(part.tolist() for part in apply_updates(ids(tokens), updates)) == expected


def test_inserted_tokens_that_equal_their_neighbours_do_not_shift_a_range():
    update = Update((9, 7), "", ids([7, 7]), insert=True)
    token_ids, ranges = apply_updates(ids([7, 9, 7, 7, 5]), [update, update])
    assert (token_ids.tolist(), ranges.tolist()) == ([7, 9, *[7] * 6, 5], [[3, 5], [5, 7]])


@pytest.mark.parametrize("insert", [False, True])
@pytest.mark.parametrize("name", [SMOLLM, "google-t5/t5-small"])
def test_a_marker_that_merges_with_its_neighbours_is_matched_as_text(name, insert):
    tokenizer = AutoTokenizer.from_pretrained(name)
    encoder, marker, item = (
        PromptEncoder(tokenizer, len(tokenizer), 100),
        "[pic]",
        tokenizer.unk_token,
    )
    text = "Naïve 🦜([pic]), then [pic]."
    target = tuple(tokenizer.encode(marker, add_special_tokens=False))
    updates = [Update(target, marker, ids([tokenizer.unk_token_id] * 2), insert)] * 2
    with pytest.raises(TargetMissing):
        apply_updates(encoder.from_text(text, True), updates)

    token_ids, ranges = encoder.with_updates(text, True, updates)
    written = (
        text.replace(marker, marker + item * 4, 1) if insert else text.replace(marker, item * 2)
    )
    assert token_ids.tolist() == tokenizer.encode(written)
    assert [token_ids[start:end].tolist() for start, end in ranges] == [
        updates[0].content.tolist()
    ] * 2


def test_text_that_normalises_to_a_marker_captures_no_item():
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    encoder = PromptEncoder(tokenizer, len(tokenizer), 100)
    update = Update(tuple(tokenizer.encode("pic", add_special_tokens=False)), "pic", ids([5]))
    with pytest.raises(PromptError, match="reads as an image marker"):
        encoder.with_updates("\uff50\uff49\uff43 and pic", False, [update])
