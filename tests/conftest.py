import pytest
from hypothesis import settings

from tests.tiny_models import write_tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama."""
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_thinker(tmp_path_factory):
    """The folder of a tiny random Qwen3 whose tokenizer has <think> and </think>."""
    return write_tiny_model(tmp_path_factory.mktemp("thinker"), "qwen3", thinking=True)
