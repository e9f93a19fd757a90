import pytest
from transformers import AutoTokenizer

from tests.models import SMOLLM, save_tiny


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Random weights behind a real tokenizer: fast enough to keep several replicas busy."""
    folder = tmp_path_factory.mktemp("small")
    reference = save_tiny(folder, "llama", vocab_size=49152, max_position_embeddings=16384)
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    return reference
