"""Call the greeter through a proxy: python3 client.py [HOST:PORT]"""

import sys

import grpc
from google.protobuf.wrappers_pb2 import StringValue

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:9000"
codec = StringValue.SerializeToString, StringValue.FromString
app = [("application", "greeter")]  # Optional while the cluster has only one gRPC app.

with grpc.insecure_channel(address) as channel:
    greet = channel.unary_unary("/example.Greeter/Greet", *codec)
    spell = channel.unary_stream("/example.Greeter/Spell", *codec)
    print(greet(StringValue(value="Ada"), metadata=app, timeout=30).value)
    for letter in spell(StringValue(value="towpath"), metadata=app, timeout=30):
        print(letter.value, end=" ", flush=True)
    print()
