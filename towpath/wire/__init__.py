"""The documents that processes send each other, and the interface of a proxy."""
