"""The fields of a request. One that is not listed here is refused, since ignoring it would mislead."""

from __future__ import annotations

from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json, to_json

from sut.serving.errors import ApiError

MOST_MESSAGES, MOST_STOPS, LONGEST_STOP, MOST_BIASES = 2048, 16, 256, 1024
MOST_LOGPROBS = 20  # for one token, as at OpenAI
LONGEST_TEMPLATE, LONGEST_SALT = 2**16, 2**10  # characters

# What a SUT cannot do, each with the values that ask for nothing. Many clients send those unasked.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["top_logprobs", "priority"], (0, 0.0)),
    **dict.fromkeys(["logprobs", "echo", "use_beam_search", "continue_final_message"], (False,)),
    **dict.fromkeys(["functions", "allowed_token_ids", "bad_words"], ([],)),
    **dict.fromkeys(["images", "thinking_blocks", "reasoning_details"], ([],)),
    **dict.fromkeys(["spaces_between_special_tokens", "include_reasoning"], (True,)),
    "length_penalty": (1, 1.0),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(["suffix", "refusal"], ("",)),
    "function_call": ("none", "auto"),
}
# No value of these can change an answer. They are labels, hints for a hosted service's caches and bills, and
# what client libraries add to a message that they send back.
_IGNORED = {
    *("user", "metadata", "store", "request_id", "safety_identifier", "service_tier", "include_obfuscation"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "prediction"),
    *("annotations", "parsed", "parsed_arguments", "index", "provider_specific_fields", "extra_content"),
    *("prompt_cache_breakpoint", "cache_prompt"),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _text_of_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError('only parts of the form {"type": "text", "text": "..."} can be read')
    return "\n".join(part["text"] for part in content)


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if not _is_idle(name, value)}


def _is_idle(name: str, value: Any) -> bool:
    # By type too: `logprobs: 0` asks for the chosen token's, and in Python 0 equals False.
    return (
        value is None
        or name in _IGNORED
        or any(type(value) is type(each) and value == each for each in _NEUTRAL.get(name, ()))
    )


class StreamOptions(_Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


def _arguments(given: Any) -> Any:
    """Clients send them as JSON text, and chat templates take an object."""
    try:
        return from_json(given.strip() or "{}", allow_inf_nan=False) if isinstance(given, str) else given
    except ValueError as error:
        raise ValueError(f"they are not JSON ({error}). Leave out a call that was cut short") from None


class ToolChoice(NamedTuple):
    mode: str = "auto"
    names: tuple[str, ...] | None = None  # if only these may be called
    is_single: bool = False


def _tool_choice(given: Any) -> ToolChoice:
    match given:
        case "auto" | "none" | "required":
            return ToolChoice(given)
        case {"type": "function", "function": {"name": str(name)}}:
            return ToolChoice("required", (name,), is_single=True)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}} if tools:
            return ToolChoice(
                mode, tuple(name for tool in tools for name in _tool_choice(tool).names or [""])
            )
    raise ValueError('give "auto", "none", "required", or {"type": "function", "function": {"name": "..."}}')


class JsonSchema(_Fields):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool = True


class ResponseFormat(_Fields):
    type: Literal["json_object", "json_schema"]
    json_schema: JsonSchema = Field(default_factory=lambda: JsonSchema.model_validate({}))

    @model_validator(mode="after")
    def _fits_its_type(self) -> ResponseFormat:
        if (self.type == "json_schema") != ("json_schema" in self.model_fields_set):
            raise ValueError('json_schema goes with the type "json_schema", and with no other')
        return self


class Function(_Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = Field(False, exclude=True)


class Tool(_Fields):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(_Fields):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_arguments)] = {}


class ToolCall(_Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text_of_parts)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for the same
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    id: str | None = Field(None, exclude=True)  # a label of the client's

    @model_validator(mode="after")
    def _fits_its_role(self) -> Message:
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only the assistant's message may have tool_calls")
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError("it has no content")
        return self


class Body(_Fields):
    model: str | None = None
    add_special_tokens: bool | None = None


class Conversation(_Fields):
    chat_template: str | None = Field(None, max_length=LONGEST_TEMPLATE)
    chat_template_kwargs: dict[str, Any] = {}
    messages: list[Message] = Field([], max_length=MOST_MESSAGES)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    tools: list[Tool] = []
    tool_choice: Annotated[ToolChoice, PlainValidator(_tool_choice)] = ToolChoice()
    parallel_tool_calls: bool = True

    @cached_property
    def offered_tools(self) -> list[dict[str, Any]]:
        """A model that must call none is told of none, since nothing else would keep it from calling."""
        return [tool.model_dump() for tool in self.tools] if self.tool_choice.mode != "none" else []

    @property
    def must_call(self) -> bool:
        return self.tool_choice.mode == "required"

    @property
    def callable_functions(self) -> list[Function]:
        names, functions = self.tool_choice.names, {tool.function.name: tool.function for tool in self.tools}
        if unknown := [name for name in names or () if name not in functions]:
            raise ApiError(f"tools has no function named {unknown[0][:80]!a}.", "tool_choice")
        if not functions:
            raise ApiError("it asks for a call, but there are no tools.", "tool_choice")
        return [function for name, function in functions.items() if names is None or name in names]


class GenerationRequest(Body):
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=10**9)
    repetition_penalty: float = Field(1, ge=1e-3, le=1e3)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    min_p: float | None = Field(None, ge=0, le=1)
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,8})$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, max_length=MOST_BIASES)
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]],
        Field(max_length=MOST_STOPS),
        BeforeValidator(_listed),
    ] = []
    stop_token_ids: list[Annotated[int, Field(ge=0)]] = Field([], max_length=MOST_STOPS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    cache_salt: str | None = Field(None, max_length=LONGEST_SALT)
    response_format: ResponseFormat | None = None

    @property
    def constrained_by(self) -> str | None:
        """The field that asks for a grammar."""
        return "response_format" if self.response_format else None

    @property
    def has_form(self) -> bool:
        """Whether its answer is whole only once the grammar says so."""
        return bool(self.response_format) or (isinstance(self, Conversation) and self.must_call)

    @property
    def likeliest(self) -> int | None:
        """How many of the likeliest tokens it wants beside each token's log-probability, if it wants that."""
        raise NotImplementedError

    @property
    def echoes(self) -> bool:
        return False


class PromptRequest(GenerationRequest):
    prompt: Any  # a text, token ids, or a list of either
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    echo: bool = False
    # Some clients send these on every path.
    tools: list[Any] = Field([], max_length=0)
    tool_choice: Literal["auto", "none"] = "none"
    parallel_tool_calls: bool = True

    @property
    def likeliest(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo


class ChatRequest(GenerationRequest, Conversation):
    messages: list[Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)

    @property
    def likeliest(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("it needs logprobs: true.", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    @property
    def constrained_by(self) -> str | None:
        if self.must_call or self.tool_choice.names:
            return "tool_choice"
        is_strict = self.offered_tools and any(tool.function.strict for tool in self.tools)
        return super().constrained_by or ("tools" if is_strict else None)


class TokenizeRequest(Body, Conversation):
    prompt: str | None = None


Fields = TypeVar("Fields", bound=Body)


def parse(body: bytes, kind: type[Fields]) -> Fields:
    try:
        given = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(given, dict):
        raise ApiError("The body must be a JSON object.")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
    cause = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        cause = "this server cannot honour that field. Leave it out"
        if neutral := _NEUTRAL.get(str(problem["loc"][-1])):
            cause += f", or give {to_json(neutral[0]).decode()}"
    raise ApiError(f"{cause}.", ".".join(map(str, problem["loc"]))[:200])
