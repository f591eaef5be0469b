"""Private. W3C trace context."""

import sys
from collections.abc import Mapping

_HEADERS = ("traceparent", "tracestate", "baggage")


def trace_in(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items() if name.lower() in _HEADERS}


def current_trace() -> dict[str, str]:
    """That of OpenTelemetry's current span. A program that has not imported it has none."""
    carrier: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.propagate import inject

        inject(carrier)
    return trace_in(carrier)
