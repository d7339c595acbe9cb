"""Turn rows into documents of tokens, with a label for each token that the model is to learn."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch.utils._pytree import tree_leaves

from ddpx.data import conversations
from ddpx.data.chat_templates import ChatTemplate, Rendered, says
from ddpx.data.conversations import Conversation, Names
from ddpx.data.rows import Row, is_empty
from ddpx.data.sources import MOST_NAMED
from ddpx.data.tokens import CannotSplitError, tokens_and_spans, tokens_of
from ddpx.errors import listed

log = logging.getLogger(__name__)
IGNORED = -100
_MOST_COLUMNS_NAMED = 200
# How far from an answer's end its stop token may be. Templates add line ends and such after it.
_TOKENS_AFTER_A_STOP = 8
# The prompts that the Alpaca form is defined by, for a model that has no chat template.
_ALPACA = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the "
    "request.\n\n### Instruction:\n{}\n\n{}### Response:\n"
)
_ALPACA_WITH_INPUT = ", paired with an input that provides further context"


class Document(NamedTuple):
    """`labels[i]` is the token to predict after `tokens[i]`, or IGNORED."""

    tokens: np.ndarray
    labels: np.ndarray
    where: str


class DocumentReader:
    def __init__(self, tokenizer: Any, names: Names) -> None:
        self.tokenizer, self._names, self._template = tokenizer, names, ChatTemplate(tokenizer)
        self._end: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._text_column = next((theirs for theirs, ours in names.ours.items() if ours == "text"), None)
        self._known = {"", *self.columns, *names.left_out}
        self._has_named_prompt = False

    @property
    def columns(self) -> list[str]:
        """The data's names for what is read. The first is that of plain text."""
        return list(dict.fromkeys([self._text_column or "text", *self._names.ours, *conversations.COLUMNS]))

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Those that end what the model is taught to write."""
        of_answers = self._template.stop_tokens() if self.tokenizer.chat_template else []
        return list(dict.fromkeys([*of_answers, *self._end]))

    @cached_property
    def _around_a_text(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        bare, whole = (self.tokenizer("a", add_special_tokens=each)["input_ids"] for each in (False, True))
        start = next(index for index in range(len(whole) + 1) if whole[index : index + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    def _name_unread_columns(self, row: Row) -> None:
        new = [name for name in row.fields if name not in self._known]
        if new and len(self._known) < _MOST_COLUMNS_NAMED:
            self._known.update(new)
            log.info("Columns that are not read, from %s on: %s.", row.where, listed(new, MOST_NAMED))

    def documents(self, row: Row) -> Iterator[Document]:
        self._name_unread_columns(row)
        is_chosen_text = self._text_column is not None and not is_empty(row.fields.get(self._text_column))
        names, row = list(row.fields), Row(row.where, self._names.renamed(row.fields))
        try:
            if not is_chosen_text and (conversation := conversations.conversation_of(row, self._names)):
                yield from self._of_conversation(row, conversation)
            elif "text" in row.fields:
                yield from self._of_text(row, is_chosen_text)
            else:
                raise row.fault(
                    f"it has {', '.join(names)}, and none of {self._text_column or 'text'}, messages, prompt "
                    "with completion, or instruction with output. Map other names, as in "
                    "data.columns={prompt:question,completion:answer}"
                )
        except CannotSplitError as error:
            raise row.fault(f"it is too long to tokenize whole, and {error}") from error
        except (TypeError, UnicodeError) as error:
            if any(0xD800 <= ord(each) < 0xE000 for text in _texts(row.fields) for each in text):
                raise row.fault("its text is not valid Unicode") from error
            raise

    def _refuse_unread(self, row: Row, read: set[str], texts: list[str]) -> None:
        """A column that only repeats what is read loses nothing."""
        for column in conversations.CONTENT_COLUMNS:
            if column not in read and not is_empty(value := row.fields.get(column)):
                repeated = [any(each.strip() in text for text in texts) for each in _texts(value)]
                if not repeated or not all(repeated):
                    raise _unread(row, column)

    def _of_text(self, row: Row, is_chosen: bool) -> Iterator[Document]:
        text = "" if is_empty(row.fields["text"]) else row.fields["text"]
        if not isinstance(text, str):
            raise row.fault(f"its {self._text_column or 'text'} is {type(text).__name__}, not text")
        if not is_chosen:
            # Synthetic texts are published with the prompt that another model wrote them for.
            if not is_empty(row.fields.get("prompt")) and not self._has_named_prompt:
                self._has_named_prompt = True
                log.info("Columns that are not read beside a text, from %s on: prompt.", row.where)
            self._refuse_unread(row, {"prompt"} if text else set(), [text])
        if not text or text.isspace():
            return
        tokens, (before, after) = tokens_of(self.tokenizer, text), self._around_a_text
        before = _unless_present(before, tokens)
        if self._end and text[-200:].rstrip().endswith(self.tokenizer.eos_token):
            after = []
        elif after[-1:] != self._end:
            after = after + self._end
        tokens = np.concatenate([before, tokens, after], dtype=np.int32, casting="unsafe")
        yield Document(tokens[:-1], tokens[1:], row.where)

    def _plain_prompt(self, row: Row, conversation: Conversation) -> str | None:
        """The whole prompt of a row that is not to go through a chat template."""
        prompt = conversation.messages[0]["content"]
        is_pair = conversation.origins == ["prompt", "completion"] and not conversation.options
        if self.tokenizer.chat_template:
            given = dict(zip(conversation.origins, conversation.messages, strict=True)).get("prompt")
            if given is None or not self._template.has_rendered(given["content"]):
                return None
            if not is_pair:
                raise row.fault("its prompt is rendered already, which leaves no place for its other fields")
        if is_pair:
            return prompt
        if conversation.origins != ["instruction", "output"] or conversation.options:
            raise row.fault(
                "it is a conversation, and the tokenizer has no chat template. Set data.chat_template"
            )
        if any(is_empty(row.fields.get(each)) for each in ("instruction", "input")):
            return _ALPACA.format("", prompt, "")
        return _ALPACA.format(
            _ALPACA_WITH_INPUT, row.fields["instruction"], f"### Input:\n{row.fields['input']}\n\n"
        )

    def _of_conversation(self, row: Row, conversation: Conversation) -> Iterator[Document]:
        contents = [each["content"] for each in conversation.messages]
        self._refuse_unread(row, conversation.columns, contents)
        text = row.fields.get("text")
        # Alpaca is published with each row rendered too.
        if not is_empty(text) and not (isinstance(text, str) and says(text, contents[-1])):
            raise _unread(row, "text")
        if (prompt := self._plain_prompt(row, conversation)) is None:
            for rendered in self._template.render(row, conversation):
                yield self._labelled(row, rendered, before=[])  # A template writes its own first tokens.
        else:
            text = prompt + contents[-1]
            yield self._labelled(row, Rendered(text, [(len(prompt), len(text))]), self._around_a_text[0])

    def _labelled(self, row: Row, rendered: Rendered, before: list[int]) -> Document:
        tokens, spans = tokens_and_spans(self.tokenizer, *rendered)
        before = _unless_present(before, tokens)
        tokens = np.concatenate([before, tokens], dtype=np.int32, casting="unsafe")
        labels, length = np.full_like(tokens, IGNORED), 0
        for start, stop in np.array(spans) + len(before):
            start, length = max(start, 1), stop - 1
            labels[start - 1 : stop - 1] = tokens[start:stop]
            ending = tokens[max(start, stop - _TOKENS_AFTER_A_STOP) : stop]
            if self._end and set(self.stop_tokens).isdisjoint(ending.tolist()):
                # As a label alone, so that later turns see just what the template gives them.
                labels[stop - 1], length = self._end[0], stop
        return Document(tokens[:length], labels[:length], row.where)


def _unless_present(first: list[int], tokens: np.ndarray) -> list[int]:
    """A text that was rendered beforehand has its own first tokens."""
    return [] if tokens[: len(first)].tolist() == first else first


def _texts(value: Any) -> list[str]:
    return [each for each in tree_leaves(value) if isinstance(each, str)]


def _unread(row: Row, column: str) -> Exception:
    return row.fault(
        f"its {column} would not reach the model. Give it a meaning in data.columns, or do without it by "
        f"data.columns={{{column}:null}}"
    )
