# With Towpath's own environment active, so that python3 can import it:
#   towpath up examples/prefill_decode/apps.yaml
#   python3 examples/prefill_decode/ask.py "the horse pulls the barge along the canal"
apps:
  prefill:
    command: python3 prefill.py
    max_ongoing_requests: 1
  decode:
    command: python3 decode.py
    replicas: 2
    max_ongoing_requests: 2
