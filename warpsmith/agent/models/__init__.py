"""Clients for any OpenAI-compatible endpoint: Chat Completions and Responses."""

from warpsmith.agent.models.base import Item, Meter, Model, Reply, ToolCall
from warpsmith.agent.models.chat import ChatModel
from warpsmith.agent.models.endpoint import Endpoint
from warpsmith.agent.models.refusals import ContextFull, EndpointError
from warpsmith.agent.models.responses import ResponsesModel

MODELS: dict[str, type[ChatModel | ResponsesModel]] = {"chat": ChatModel, "responses": ResponsesModel}

__all__ = ["MODELS", "ContextFull", "Endpoint", "EndpointError", "Item", "Meter", "Model", "Reply", "ToolCall"]
