"""A small HTTP proxy inside the agent, for a machine that cannot have HAProxy."""

from towpath.builtin.proxy import BuiltinProxy as BuiltinProxy
