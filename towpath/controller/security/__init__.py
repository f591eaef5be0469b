"""The cluster's own CA, the credentials of its nodes, and certificates for users' hosts."""
