"""This node's GPUs: which ones it offers, what uses their memory, and who may change that next.

`devices`, `booking` and `accounting` make decisions and do no I/O.
"""
