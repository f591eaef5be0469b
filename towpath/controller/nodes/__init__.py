"""What nodes report, whether they are alive, and the states of their proxies and ports."""
