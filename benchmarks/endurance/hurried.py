"""`towpath`, with its slowest timers and longest histories cut, so that a run outlasts each."""

import os
import sys

from towpath.cli import main
from towpath.cli.loading import loading

with loading():
    if sys.argv[1] == "controller":
        from towpath.controller.deployments import history
        from towpath.controller.runs import life
        from towpath.controller.security import authority
        from towpath.controller.serving import usage
        from towpath.controller.store import sources

        authority.RENEW_AFTER_S = 60  # Otherwise 30 days.
        sources.SPARED_S = 60  # Otherwise an hour.
        history.KEPT_DEPLOYMENTS = 40  # Otherwise 200.
        life.KEPT_PRE_DEPLOYS = 10  # Otherwise 50.
        usage.MAX_RECORDS = 900  # Otherwise 50,000.
    elif os.environ.get("RENEW_OFTEN"):
        from towpath.agent.link import reporter

        reporter.LEAST_RENEWAL_GAP_S = 0  # Otherwise an hour.

main()
