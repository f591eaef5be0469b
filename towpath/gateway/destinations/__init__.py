"""Where a request goes, and when.

`fallbacks` orders the models that it may try, `stored` leads a follow-up to the server that has its
response, and `turns` gives it its place in a queue.
"""
