"""Commands that start at most once: jobs, `pre_deploy` and `towpath run`."""
