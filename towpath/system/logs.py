"""The daemons' own log: readable on a terminal, JSON elsewhere."""

import logging
import sys

import structlog


def configure_logging(level: str, log_format: str) -> None:
    """May be called again while running. Libraries' records take the same form as ours."""
    terminal = sys.stderr.isatty()
    readable = log_format == "text" or (log_format == "auto" and terminal)
    stamps: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if readable else "iso", utc=not readable),
        structlog.processors.format_exc_info,
    ]
    render: structlog.typing.Processor = (
        # repr keeps a newline or an escape code in users' text from forging a line.
        structlog.dev.ConsoleRenderer(
            colors=terminal, repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
        )
        if readable
        else structlog.processors.JSONRenderer()
    )
    formatter = structlog.stdlib.ProcessorFormatter
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        formatter(foreign_pre_chain=stamps, processors=[formatter.remove_processors_meta, render])
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("towpath").setLevel(level.upper())
    structlog.configure(
        processors=[structlog.stdlib.filter_by_level, *stamps, formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
