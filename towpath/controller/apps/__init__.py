"""Decisions about one app: commands, revisions, rollouts, autoscaling and replicas' lives."""
