"""What a tool or reward file that was written for verl imports instead of verl. See docs/verl-tools.md."""

import re
import uuid
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import pydantic

from rollick.rewards.built_in import BUILT_IN, auto, route

__all__ = [
    "BaseTool",
    "OpenAIFunctionParametersSchema",
    "OpenAIFunctionPropertySchema",
    "OpenAIFunctionSchema",
    "OpenAIFunctionToolSchema",
    "ToolResponse",
    "default_compute_score",
    "function_tool",
    "gsm8k",
    "math_dapo",
    "rollout_trace_op",
]

_F = TypeVar("_F")


class OpenAIFunctionPropertySchema(pydantic.BaseModel, extra="allow"):
    type: str | list[str] | None = None
    description: str | None = None


class OpenAIFunctionParametersSchema(pydantic.BaseModel, extra="allow"):
    type: str
    properties: dict[str, OpenAIFunctionPropertySchema]
    required: list[str] = []


class OpenAIFunctionSchema(pydantic.BaseModel, extra="allow"):
    name: str
    description: str
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema(type="object", properties={})


class OpenAIFunctionToolSchema(pydantic.BaseModel):
    type: str
    function: OpenAIFunctionSchema


class ToolResponse(pydantic.BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


class BaseTool:
    """Each call runs `create`, `execute` and `release`. `execute` returns a response, a reward and metrics."""

    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None) -> None:
        self.config, self.tool_schema = config, tool_schema
        if not (schema := tool_schema or self.get_openai_tool_schema()):
            raise ValueError("The tool has no schema. Give it a tool_schema, or define get_openai_tool_schema.")
        self.tool_schema, self.name = schema, schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema | None:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **kwargs: Any) -> tuple[Any, Any, Any]:
        raise NotImplementedError(f"{type(self).__name__} defines no `execute`.")

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        pass


def function_tool(name: str | Callable[..., Any] | None = None, *, schema: Any = None) -> Any:
    """Marks a function as a tool, bare or with a name and a schema to use instead of its own."""

    def mark(function: Any) -> Any:
        function._function_tool = (name if isinstance(name, str) else function.__name__, schema)
        return function

    return mark(name) if callable(name) else mark


def rollout_trace_op(function: _F) -> _F:
    """Traces nothing. The run's episode files have every call and result."""
    return function


def default_compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **kwargs: Any
) -> Any:
    """The `auto` reward. As in verl, only DAPO's sources give a dict."""
    result = auto(solution_str, ground_truth, data_source)
    return result if route(data_source) == "math_dapo" else result["score"]


def _gsm8k_number(solution_str: str, method: str = "strict") -> Any:
    if method == "strict":
        return BUILT_IN["gsm8k"](solution_str, "")["pred"]
    if method != "flexible":
        raise ValueError(f"method is {method!r}. Give 'strict' or 'flexible'.")
    found = re.findall(r"-?[0-9.,]+", solution_str[-300:])
    return next(reversed([number for number in found if number != "."] or found), None)


def _gsm8k_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    number = _gsm8k_number(solution_str, method)
    return 0.0 if number is None else score if number == ground_truth else format_score


def _math_dapo_score(solution_str: str, ground_truth: Any, strict_box_verify: bool = False) -> Any:
    return BUILT_IN["math_dapo"](solution_str, ground_truth, strict_box_verify)


gsm8k = SimpleNamespace(compute_score=_gsm8k_score, extract_solution=_gsm8k_number)
math_dapo = SimpleNamespace(compute_score=_math_dapo_score)
