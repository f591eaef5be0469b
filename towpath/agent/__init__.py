"""Private. One node: subscribes, supervises replicas, drives a proxy, reports."""
