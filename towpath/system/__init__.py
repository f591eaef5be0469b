"""Linux processes, files, ports and logging, as the daemons need them."""
