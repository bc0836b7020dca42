"""Runs tool calls within their deadline: async tools as tasks, and the others in processes that can be killed."""

import copy
import functools
from typing import Any

from rollick.agents.side_loop import SideLoop, finishes
from rollick.agents.tool import AnyTool, InWorker, Output
from rollick.agents.verl_tools import VerlTool, load_tools
from rollick.chat.formats import Call
from rollick.config.agent import ToolsConfig
from rollick.errors import InputError, RunError
from rollick.types import Task
from rollick.usercode.loading import Modules
from rollick.usercode.worker import Worker
from rollick.usercode.workers import Workers


class Toolbox:
    def __init__(self, config: ToolsConfig, side: SideLoop, loaded: Modules) -> None:
        self.config, self._side = config, side
        tools = load_tools(config, loaded)
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise InputError("There are two tools of one name. The model calls them by name, so rename one.")
        self.schemas = {tool.name: tool.schema() for tool in tools}
        self.gives_rewards = any(isinstance(tool, VerlTool) for tool in tools)
        blocking = config.model_copy(update={"functions": [t.source for t in tools if t.source and not t.is_async]})
        make = functools.partial(InWorker, functools.partial(load_tools, blocking, {}))
        self._workers = Workers([Worker(make, "tool", config.timeout, "tools.timeout") for _ in range(config.workers)])

    def refusal(self, call: Call) -> str | None:
        """Why this call cannot run, in words for the model."""
        if call.name not in self._tools:
            raise InputError(
                f"The model was offered the tool {call.name!r}, which cannot run. Add it to tools.functions."
            )
        return self._tools[call.name].refusal(call.arguments)

    async def run(self, call: Call, task: Task, seed: int) -> Output:
        tool = self._tools[call.name]
        given = task if tool.wants_task else None
        if not tool.is_async:
            return await self._workers.lend(_in_worker, (call.name, call.arguments, given, seed))
        future = self._side.submit(_awaited(tool, call.arguments, copy.deepcopy(given)))
        try:
            if await finishes(future, self.config.timeout) and not future.cancelled():
                return future.result()
        finally:
            future.cancel()
        return _stopped(f"The tool timed out after {self.config.timeout:g} s (tools.timeout), and was cancelled.")

    def close(self) -> None:
        self._workers.close()


def _in_worker(worker: Worker, call: Any) -> Output:
    try:
        output: Output = worker.call(call)
        return output
    except RunError as error:
        return _stopped(str(error))


async def _awaited(tool: AnyTool, arguments: dict[str, Any], task: Task | None) -> Output:
    try:
        return tool.output(await tool.start(arguments, task))
    except (Exception, SystemExit) as error:
        return tool.failed(error)


def _stopped(why: str) -> Output:
    return Output(f"Error: {why.partition(' (')[0].rstrip('.')}.", why)
