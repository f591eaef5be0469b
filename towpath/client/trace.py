"""W3C trace context."""

import sys
from collections.abc import Mapping

_HEADERS = ("traceparent", "tracestate", "baggage")


def trace_in(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items() if name.lower() in _HEADERS}


def current_trace() -> dict[str, str]:
    """The context of OpenTelemetry's current span; empty if the program has not imported it."""
    carrier: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.propagate import inject

        inject(carrier)
    return trace_in(carrier)
