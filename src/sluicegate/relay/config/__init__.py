"""The flow file, as types."""

from .compiled import reply_condition
from .destinations import Email, Http, OAuth, ReplyRule
from .errors import ConfigError
from .load import load_config, parse_config
from .model import Batch, Budget, Config, Dedupe, Flow, Split, Tls
from .secrets import Verbatim
from .values import Address, is_loopback

__all__ = [
    "Address",
    "Batch",
    "Budget",
    "Config",
    "ConfigError",
    "Dedupe",
    "Email",
    "Flow",
    "Http",
    "OAuth",
    "ReplyRule",
    "Split",
    "Tls",
    "Verbatim",
    "is_loopback",
    "load_config",
    "parse_config",
    "reply_condition",
]
