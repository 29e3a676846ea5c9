"""The OpenAI-compatible server and its page."""

from moot.server.app import create_app
from moot.server.limits import Limits

__all__ = ["Limits", "create_app"]
