import pytest

from tests.recipes.chat_model import write_chat_model


@pytest.fixture
def base(tmp_path, monkeypatch):
    """A tiny Llama with a tied head, as published, in the working folder."""
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    return write_chat_model(tmp_path / "base")
