"""Read a row as a conversation, in the forms of OpenAI, TRL, ShareGPT and Alpaca.

The result has the form that transformers' chat templates take.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from ddpx.data.rows import Row, is_empty
from ddpx.errors import DDPXError

Message = dict[str, Any]

# For each form, the column that has its answers, and those that have its questions.
_FORMS = {
    "messages": (),
    "conversations": (),
    "conversation": (),
    "completion": ("prompt",),
    "output": ("instruction", "input", "history"),
}
_OF_ANY_FORM = ("system", "system_prompt", "tools", "functions", "documents", "chat_template_kwargs")
# Columns that other tools read. A row that has one is refused, since its answer may depend on it.
_NOT_READ = ("context", "reasoning", "thinking", "response", "chosen", "rejected", "completions")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_VERDICTS = ("label", "kto_tag", "weight")
CONTENT_COLUMNS = (*_FORMS, *_FORMS["completion"], *_FORMS["output"], *_OF_ANY_FORM, *_NOT_READ, *_MEDIA)
COLUMNS = (*CONTENT_COLUMNS, *_VERDICTS)
_MESSAGE_KEYS = ("role", "content", "weight", "tool_calls", "reasoning_content", "thinking")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
ROLES = ("system", "user", "assistant", "tool")
MOST_MESSAGES = 2000


class Names:
    """`data.columns`: for a name that ddpx reads, the name that the data has. None leaves a field out."""

    def __init__(self, given: dict[str, str | None]) -> None:
        given = {key.strip().lower(): value and value.strip().lower() for key, value in given.items()}
        known = dict.fromkeys(
            ("text", *_FORMS, "prompt", *_FORMS["output"], *_OF_ANY_FORM, *_MESSAGE_KEYS, *ROLES)
        )
        for ours, theirs in given.items():
            if theirs is not None and ours not in known:
                hint = f"Write {{{theirs}:{ours}}}" if theirs in known else f"It reads {', '.join(known)}"
                raise DDPXError(f"data.columns has the key {ours}, which is no name that ddpx reads. {hint}.")
        self.ours = {theirs: ours for ours, theirs in given.items() if theirs is not None}
        if len(self.ours) < sum(theirs is not None for theirs in given.values()):
            raise DDPXError("data.columns gives one of the data's names two meanings.")
        # The data's names that are those of columns, and not of a message's keys or of roles.
        self.columns = {name for name, ours in self.ours.items() if ours not in (*_MESSAGE_KEYS, *ROLES)}
        self.left_out = {ours for ours, theirs in given.items() if theirs is None}

    def renamed(self, fields: dict[Any, Any]) -> dict[str, Any]:
        """With ddpx's names. A field that is mapped to a name takes the place of one that has it."""
        lowered = {str(key).strip().lower(): value for key, value in fields.items()}
        kept = {key: value for key, value in lowered.items() if key not in self.left_out | self.ours.keys()}
        return kept | {self.ours[key]: value for key, value in lowered.items() if key in self.ours}


@dataclass
class Conversation:
    form: str
    messages: list[Message] = field(default_factory=list)
    # For each message, whether the model is to learn it, and what an error calls it.
    is_learned: list[bool] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)
    # For the template: `tools`, `documents`, and the row's own keywords.
    options: dict[str, Any] = field(default_factory=dict)
    # The row's columns that this holds.
    columns: set[str] = field(default_factory=set)


def _parsed(value: Any) -> Any:
    """Tables, and OpenAI's arguments, hold structures as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


class _Reader:
    def __init__(self, row: Row, names: Names, form: str) -> None:
        self._row, self._names = row, names
        self.conversation = Conversation(form)

    def _take(self, column: str) -> Any:
        self.conversation.columns.add(column)
        return None if is_empty(value := self._row.fields.get(column)) else value

    def _objects(self, value: Any, origin: str) -> list[dict[str, Any]]:
        value = _parsed(value)
        items = list(map(_parsed, value)) if isinstance(value, list) else [value]
        if not all(isinstance(each, dict) for each in items):
            raise self._row.fault(f"its {origin} is not a list of objects, or the JSON of one")
        return items

    def _text(self, value: Any, origin: str) -> str:
        if isinstance(value, list):  # OpenAI's parts.
            parts = self._objects(value, origin)
            if others := [part.get("type") for part in parts if not isinstance(part.get("text"), str)]:
                raise self._row.fault(
                    f"its {origin} has a part of type {others[0]}, and only text is learned"
                )
            return "".join(part["text"] for part in parts)
        if not is_empty(value) and not isinstance(value, str):
            raise self._row.fault(f"its {origin} is {type(value).__name__}, not text")
        return "" if is_empty(value) else value

    def _add(self, role: str, content: Any, origin: str, is_learned: bool = True, **more: Any) -> None:
        self.conversation.messages.append({"role": role, "content": self._text(content, origin)} | more)
        self.conversation.is_learned.append(is_learned and role == "assistant")
        self.conversation.origins.append(origin)

    def _calls(self, given: Any, origin: str) -> list[dict[str, Any]]:
        calls = []
        for call in self._objects(given, f"{origin}.tool_calls"):
            rest = {key: value for key, value in call.items() if value is not None}
            function = _parsed(rest.pop("function")) if "function" in rest else rest
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise self._row.fault(f"one of its {origin}.tool_calls has no name")
            if unknown := function.keys() - {"name", "arguments", "id", "type", "index"}:
                raise self._row.fault(f"one of its {origin}.tool_calls has {min(unknown)}, which is not read")
            arguments = {} if is_empty(function.get("arguments")) else _parsed(function["arguments"])
            called = {"name": function["name"], "arguments": arguments}
            calls.append(
                {"type": "function", "function": called} | {k: rest[k] for k in rest.keys() & {"id"}}
            )
        return calls

    def _add_message(self, given: dict[str, Any], origin: str, is_learned: bool) -> None:
        fields = self._names.renamed(given)
        role, content = fields.pop("role", None), fields.pop("content", None)
        if role is None:
            role = fields.pop("from", None)
        if content is None:
            content = fields.pop("value", None)
        fields = {key: value for key, value in fields.items() if not is_empty(value)}
        calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
        if not isinstance(role, str) or (content is None and not calls):
            raise self._row.fault(
                f'its {origin} needs a "role" and a "content". data.columns maps other names'
            )
        role = role.strip().lower()
        if role == "function_call" and not calls and isinstance(content, str):
            # LLaMA-Factory's may start with reasoning. One in any other notation is learned as it is written.
            *reasoning, call = content.rpartition("</think>")
            if call.lstrip().startswith(("[", "{")):
                calls, content = call, "".join(reasoning)
        if (weight := fields.pop("weight", 1)) not in (0, 1):
            raise self._row.fault(f"its {origin} has the weight {weight!r}, which is neither 0 nor 1")
        if calls:
            fields["tool_calls"] = self._calls(calls, origin)
        role = self._names.ours.get(role, role)
        self._add(_ROLES.get(role, role), content, origin, is_learned and bool(weight))
        self.conversation.messages[-1] |= fields

    def _add_messages(self, column: str, is_learned: bool = True) -> None:
        if len(messages := self._objects(self._take(column), column)) > MOST_MESSAGES:
            raise self._row.fault(f"its {column} has over {MOST_MESSAGES:,} messages")
        for index, each in enumerate(messages):
            self._add_message(each, f"{column}[{index}]", is_learned)

    def _add_prompt_and_completion(self) -> None:
        """TRL's form. Answers within a prompt are examples, which are not learned."""
        prompt, completion = self._take("prompt"), self._take("completion")
        # Cells of a table hold messages as JSON, and then both do. Other JSON is text like any other.
        are_cells = all(self._holds_messages(_parsed(each)) for each in (prompt, completion))
        for column, role, value in (("prompt", "user", prompt), ("completion", "assistant", completion)):
            if are_cells or self._holds_messages(value):
                self._add_messages(column, is_learned=column == "completion")
            else:
                self._add(role, value, column)

    def _holds_messages(self, value: Any) -> bool:
        first = _parsed(value[0]) if isinstance(value, list) and value else None
        return isinstance(first, dict) and bool(self._names.renamed(first).keys() & {"role", "from"})

    def _add_alpaca(self) -> None:
        """With `history`, and the line end between instruction and input, as LLaMA-Factory has them."""
        pairs = _parsed(self._take("history")) or []
        if not isinstance(pairs, list) or any(not isinstance(each, list) or len(each) != 2 for each in pairs):
            raise self._row.fault("its history is not a list of pairs, each a question and its answer")
        if 2 * len(pairs) > MOST_MESSAGES:
            raise self._row.fault(f"its history has over {MOST_MESSAGES:,} messages")
        for index, (question, answer) in enumerate(pairs):
            self._add("user", question, f"history[{index}]")
            self._add("assistant", answer, f"history[{index}]")
        parts = (self._text(self._take(column), column) for column in ("instruction", "input"))
        self._add("user", "\n".join(filter(None, parts)), "instruction")
        self._add("assistant", self._take("output"), "output")

    def _add_system(self) -> None:
        found = self.conversation
        for column in ("system_prompt", "system"):
            if not (system := self._text(self._take(column), column)):
                continue
            if found.messages[0]["role"] != "system":
                found.messages.insert(0, {"role": "system", "content": system})
                found.is_learned.insert(0, False)
                found.origins.insert(0, column)
            elif system.strip() not in found.messages[0]["content"]:
                raise self._row.fault(
                    f"its {column} differs from its {found.origins[0]}, a system message too"
                )

    def _add_options(self) -> None:
        options = self.conversation.options
        if keywords := self._take("chat_template_kwargs"):
            for each in self._objects(keywords, "chat_template_kwargs"):
                options |= each
        if documents := _parsed(self._take("documents")):
            options["documents"] = self._objects(documents, "documents")
        for column in ("tools", "functions"):
            for tool in self._objects(_parsed(self._take(column)) or [], column):
                is_bare = "name" in tool and "type" not in tool
                options.setdefault("tools", []).append(
                    {"type": "function", "function": tool} if is_bare else tool
                )

    def read(self) -> Conversation:
        found = self.conversation
        if found.form == "completion":
            self._add_prompt_and_completion()
        elif found.form == "output":
            self._add_alpaca()
        else:
            self._add_messages(found.form)
        if not found.messages:
            raise self._row.fault(f"its {found.form} is empty")
        self._add_system()
        self._add_options()
        found.is_learned[0] = False  # A template renders no prompt for it.
        if not any(found.is_learned):
            raise self._row.fault(
                "no assistant answers in it with a weight of 1, so there is nothing to learn"
            )
        return found


def conversation_of(row: Row, names: Names) -> Conversation | None:
    """None for a row that is no conversation. The row has ddpx's names."""
    fields = row.fields
    # A form that the user has mapped a column to comes first.
    for form, questions in sorted(_FORMS.items(), key=lambda each: each[0] not in names.ours.values()):
        has_question = any(not is_empty(fields.get(column)) for column in questions or [form])
        # An empty answer is still one, unless a table has it only because other rows are in this form.
        has_answer = not is_empty(fields.get(form)) or (
            fields.get(form) == "" and is_empty(fields.get("text"))
        )
        if has_question and has_answer:
            for verdict in _VERDICTS:
                value = fields.get(verdict)
                if str(value).lower() == "false" or (verdict == "weight" and value in (0, "0")):
                    raise row.fault(
                        f"its {verdict} is {value}, which marks an answer that is not to be learned"
                    )
            return _Reader(row, names, form).read()
    for form, questions in _FORMS.items():
        if form in fields and "text" not in fields and all(each in fields for each in questions[:1]):
            empty = next(each for each in (*questions[:1], form) if is_empty(fields[each]))
            raise row.fault(f"its {empty} is empty")
    return None
