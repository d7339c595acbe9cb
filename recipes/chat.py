"""Turn a conversation into tokens by the model's own template, and mark the answers among them."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from .rows import Row

Messages = list[dict[str, Any]]
COLUMNS = ("messages", "conversations", "prompt", "completion")
# ShareGPT's words.
_ROLES = {"human": "user", "gpt": "assistant"}


def _message(row: Row, given: Any) -> dict[str, Any]:
    fields = {str(key).lower(): value for key, value in given.items()} if isinstance(given, dict) else {}
    role, content = fields.pop("from", fields.get("role")), fields.pop("value", fields.get("content"))
    if not isinstance(role, str) or not (isinstance(content, str) or fields.get("tool_calls")):
        raise row.fault('each message needs a "role" and a "content", both text')
    role = role.strip().lower()
    # Parquet gives every message every key.
    return {key: value for key, value in fields.items() if value is not None} | {
        "role": _ROLES.get(role, role),
        "content": content,
    }


def messages_of(row: Row) -> Messages | None:
    """None for a row that is no conversation."""
    fields = row.fields
    given = fields.get("messages") or fields.get("conversations")
    if given is None and fields.get("prompt") is not None:
        turns = (("user", fields["prompt"]), ("assistant", fields.get("completion")))
        given = [
            each
            for role, turn in turns
            for each in (turn if isinstance(turn, list) else [{"role": role, "content": turn}])
        ]
    if given is None:
        return None
    try:
        given = json.loads(given) if isinstance(given, str) else given  # As a CSV file holds a list.
    except ValueError:
        given = None
    if not isinstance(given, list):
        raise row.fault("its messages are not a list")
    messages = [_message(row, each) for each in given]
    if not any(each["role"] == "assistant" for each in messages[1:]):
        raise row.fault("no assistant answers in it, so there is nothing to learn")
    return messages


def _marked(tokenizer: Any, text: str, answers: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
    # The template writes the special tokens itself.
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ends = np.array([end for _, end in encoded["offset_mapping"]])
    return np.array(encoded["input_ids"], np.int32), np.any(
        [(start < ends) & (ends <= end) for start, end in answers], 0
    )


def tokenized(tokenizer: Any, row: Row, messages: Messages) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Tokens, and for each whether the assistant wrote it.

    An answer is what the template adds to the prompt for it. Some templates rewrite earlier answers, as by
    dropping their reasoning. Each such answer ends a document of its own.
    """
    if not tokenizer.chat_template:
        raise row.fault(
            "it is a conversation, and the tokenizer has no chat template. Set data.chat_template"
        )

    def rendered(count: int, **options: Any) -> str:
        try:
            return tokenizer.apply_chat_template(
                messages[:count], row.fields.get("tools"), tokenize=False, **options
            )
        except Exception as error:  # A template raises what it likes.
            raise row.fault(f"the chat template refuses it ({error})") from error

    turns = [index for index, each in enumerate(messages) if index and each["role"] == "assistant"]
    whole, answers = rendered(turns[-1] + 1), []
    for index in turns:
        prompt, answered = rendered(index, add_generation_prompt=True), rendered(index + 1)
        if not answered.startswith(prompt.rstrip()):
            raise row.fault("the chat template's prompt is not the start of its answered conversation")
        span = len(prompt if answered.startswith(prompt) else prompt.rstrip()), len(answered)
        if whole.startswith(answered):
            answers.append(span)
        else:
            yield _marked(tokenizer, answered, [span])
    yield _marked(tokenizer, whole, answers)
