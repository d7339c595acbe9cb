"""Render a conversation by the model's own template, find its answers, and refuse what the template loses."""

import bisect
import copy
import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from ddpx.data.conversations import ROLES, Conversation, Message
from ddpx.data.rows import Row
from ddpx.errors import DDPXError

# Links between a call and its result, which most templates rightly leave to the order of the messages.
_BOOKKEEPING = ("role", "id", "tool_call_id", "tool_call_ids")
_MARK = re.compile(r"ddpxmark(\d+)x")
_MARKED_QUESTION = {"role": "user", "content": "ddpxmark0x"}
_WORD = re.compile(r"\w+")


class Rendered(NamedTuple):
    text: str
    # The spans of characters that are learned.
    answers: list[tuple[int, int]]


def says(text: str, content: str) -> bool:
    """Whether `text` has the words of `content` in order. Templates trim, indent and escape."""
    if content.strip() in text:
        return True
    start = 0
    for word in _WORD.finditer(content):
        if (start := text.find(word[0], start)) < 0:
            return False
        start += len(word[0])
    return bool(_WORD.search(content))


def _common_length(first: str, second: str) -> int:
    """How many characters they start with alike."""
    return bisect.bisect(range(len(first)), False, key=lambda last: not second.startswith(first[: last + 1]))


def _calling(form: Callable[[Any], Any]) -> Message:
    """An answer that calls a tool, with a mark in its arguments."""
    function = {"name": "f", "arguments": form({"a": "ddpxmark0x"})}
    call = {"type": "function", "id": "a" * 9, "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class _Marked:
    """A conversation with a mark added to each field. The marks that get rendered show what is read."""

    def __init__(self, conversation: Conversation) -> None:
        # For each mark, its message and the name of its field. The options count as the first message's.
        self.fields: list[tuple[int, str]] = []
        self.messages, self.options = copy.deepcopy((conversation.messages, conversation.options))
        for index, (message, origin) in enumerate(zip(self.messages, conversation.origins, strict=True)):
            for key, value in message.items():
                if key == "tool_calls":
                    for call in value:
                        self._mark(call["function"], "name", index, f"{origin}.tool_calls")
                        self._mark(call["function"], "arguments", index, f"{origin}.tool_calls.arguments")
                elif key not in _BOOKKEEPING and (key, message["role"]) != ("name", "tool"):
                    self._mark(message, key, index, origin if key == "content" else f"{origin}.{key}")
        for tool in self.options.get("tools", ()):
            described = tool["function"] if isinstance(tool.get("function"), dict) else tool
            for key in described.keys() & {"name", "description"}:
                self._mark(described, key, 0, "tools")
        for document in self.options.get("documents", ()):
            for key in document.keys() - _BOOKKEEPING:
                self._mark(document, key, 0, "documents")

    def _mark(self, holder: dict[str, Any], key: str, index: int, name: str) -> None:
        if (value := holder[key]) in ("", {}):
            return
        mark = f"ddpxmark{len(self.fields)}x"
        self.fields.append((index, name))
        holder[key] = value | {mark: mark} if isinstance(value, dict) else f"{value}{mark}"


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def _apply(self, messages: list[Message], **options: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, **options | {"tokenize": False})

    def _render(
        self, row: Row, messages: list[Message], options: dict[str, Any], prompt: bool = False
    ) -> str:
        try:
            return self._apply(messages, **options | {"add_generation_prompt": prompt})
        except Exception as error:  # A template raises what it likes.
            raise row.fault(f"the chat template refuses it ({error})") from error

    def _after_the_mark(self, messages: list[Message], prompt: bool = False) -> str | None:
        """What the template writes after the mark in these messages. None if it does not get that far."""
        try:
            *before, ending = _MARK.split(self._apply(messages, add_generation_prompt=prompt))
        except Exception:  # Rows of this kind are refused as they come.
            return None
        return ending if before else None

    def _text_after(self, answer: Message) -> str | None:
        return self._after_the_mark([{"role": "user", "content": "Hello"}, answer])

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """As OpenAI has them. Most templates take an object."""
        return self._text_after(_calling(dict)) is None and self._text_after(_calling(json.dumps)) is not None

    def _tokens_after(self, answer: Message) -> list[int]:
        added = self._tokenizer.added_tokens_decoder
        tokens = self._tokenizer(self._text_after(answer) or "", add_special_tokens=False)["input_ids"]
        found = [each for each in tokens if each in added and added[each].content.strip()]
        return [each for each in found if added[each].special] or found

    def _after_a_question(self, prompt: bool) -> str:
        return self._after_the_mark([_MARKED_QUESTION], prompt) or ""

    @cached_property
    def _between_turns(self) -> str:
        """What the template writes between a question and any answer."""
        prompted = self._after_a_question(True)
        answered = self._after_the_mark([_MARKED_QUESTION, {"role": "assistant", "content": "a"}]) or ""
        return prompted[: _common_length(prompted, answered)].strip()

    def has_rendered(self, prompt: str) -> bool:
        """Whether this text has been through the template already. It may go on with an open <think>."""
        return len(ending := self._between_turns) > 1 and ending in prompt[-len(ending) - 32 :]

    def stop_tokens(self) -> list[int]:
        """The tokens with which the template ends an answer, and a call of a tool. Some have none."""
        after_text = self._tokens_after({"role": "assistant", "content": "ddpxmark0x"})
        if not after_text:
            return []
        end = self._tokenizer.eos_token_id
        # Earlier ones may end parts of an answer too, unless the template always opens the next answer.
        always_prompts = self._after_a_question(True) == self._after_a_question(False)
        stop = end if end in after_text else after_text[0 if always_prompts else -1]
        after_call = self._tokens_after(_calling(json.dumps if self._takes_arguments_as_text else dict))
        return [stop] if {stop, end} & set(after_call) else [stop, *after_call[-1:]]

    def _refuse_losses(self, row: Row, conversation: Conversation) -> None:
        source = str(self._tokenizer.chat_template)
        for message, origin in zip(conversation.messages, conversation.origins, strict=True):
            role = message["role"]
            if role not in ROLES and f"'{role}'" not in source and f'"{role}"' not in source:
                raise row.fault(
                    f"its {origin} has the role {role}, which the chat template does not know. "
                    f"Map it, as in data.columns={{assistant:{role}}}"
                )
        for key in sorted(conversation.options.keys() - {"tools", "documents"}):
            value = conversation.options[key]
            if value and not isinstance(value, bool) and key not in source:
                raise row.fault(f"the chat template does not read its chat_template_kwargs.{key}")
        marked = _Marked(conversation)

        def marks(count: int) -> set[int]:
            return set(map(int, _MARK.findall(self._render(row, marked.messages[:count], marked.options))))

        found = marks(len(marked.messages))
        for mark, (index, name) in enumerate(marked.fields):
            # A template may drop the reasoning of earlier turns. Each is then learned as the last one.
            if mark not in found and conversation.messages[index]["role"] == "assistant":
                found |= marks(index + 1)
            if mark not in found:
                hint, key = "Set data.chat_template to one that renders it", name.rpartition("].")[2]
                if conversation.messages[index].get(key) in (0, 1):
                    hint += f". If it says whether to learn the turn, set data.columns={{weight:{key}}}"
                if key.isidentifier() and key != "tool_calls":
                    hint += f". To do without it, set data.columns={{{key}:null}}"
                raise row.fault(f"the chat template leaves out its {name}. {hint}")

    def render(self, row: Row, conversation: Conversation) -> Iterator[Rendered]:
        """An answer is what the template adds to the prompt for it.

        Some templates rewrite earlier answers, as by dropping their reasoning. Each such answer ends a
        text of its own.
        """
        if not self._tokenizer.is_fast:
            raise DDPXError(
                "Conversations need a tokenizer that gives offsets, as those with a tokenizer.json do."
            )
        for call in (call for each in conversation.messages for call in each.get("tool_calls", ())):
            if self._takes_arguments_as_text and not isinstance(given := call["function"]["arguments"], str):
                call["function"]["arguments"] = json.dumps(given, ensure_ascii=False)
        self._refuse_losses(row, conversation)
        messages, options = conversation.messages, conversation.options
        whole, answers, checked = self._render(row, messages, options), [], 0
        for index in (index for index, is_learned in enumerate(conversation.is_learned) if is_learned):
            prompt = self._render(row, messages[:index], options, prompt=True)
            answered = (
                whole if index == len(messages) - 1 else self._render(row, messages[: index + 1], options)
            )
            start = _common_length(prompt, answered)
            if start < len(prompt):  # Only what opens the answer may differ, as by an open <think>.
                earliest = _common_length(self._render(row, messages[:index], options), prompt)
                if start < len(prompt[:earliest].rstrip()):
                    raise row.fault(
                        "the chat template's prompt is not the start of its answered conversation"
                    )
            for each in range(checked, index + 1):
                is_context = messages[each]["role"] == "assistant" and each < index
                if not is_context and not says(answered, messages[each]["content"]):
                    raise row.fault(
                        f"the chat template leaves out part of its {conversation.origins[each]}. "
                        "Set data.chat_template to one that renders all of it"
                    )
            checked = index + 1
            if whole.startswith(answered):
                answers.append((start, len(answered)))
            else:
                yield Rendered(answered, [(start, len(answered))])
        if answers:
            yield Rendered(whole, answers)
