# pip install fastapi uvicorn
# towpath up examples/fastapi/apps.yaml
# curl http://127.0.0.1:8000/words/count -H 'Content-Type: application/json' -d '{"text": "a b a"}'
# curl -N 'http://127.0.0.1:8000/words/stream?text=one+word+at+a+time'
# The API's own pages are at http://127.0.0.1:8000/words/docs
apps:
  words:
    # Towpath removes /words from each path; --root-path puts it back in the links that FastAPI makes.
    command: uvicorn main:app --host $HOST --port $PORT --root-path /words --no-access-log
    route: /words
    health: /health
    replicas: {min: 1, max: 4, target_ongoing_requests: 4}
    max_ongoing_requests: 8
    max_queued_requests: 100
