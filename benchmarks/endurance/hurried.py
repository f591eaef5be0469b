"""`towpath`, with its slowest timers shortened so that each comes round many times in a run."""

import os
import sys

from towpath.cli import main
from towpath.cli.loading import loading

with loading():
    if sys.argv[1] == "controller":
        from towpath.controller.security import authority
        from towpath.controller.store import sources

        authority.RENEW_AFTER_S = 60  # Otherwise 30 days.
        sources.SPARED_S = 60  # Otherwise an hour.
    elif os.environ.get("RENEW_OFTEN"):
        from towpath.agent.link import reporter

        reporter.LEAST_RENEWAL_GAP_S = 0  # Otherwise an hour.

main()
