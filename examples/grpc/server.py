"""The service of greeter.proto. All that it knows of Towpath is a few variables."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.wrappers_pb2 import StringValue
from grpc_health.v1 import health, health_pb2_grpc


def greet(name, context):
    return StringValue(value=f"Hello, {name.value}, from {os.environ['TOWPATH_REPLICA']}")


def spell(word, context):
    for letter in word.value:
        yield StringValue(value=letter)
        time.sleep(0.1)


def main():
    codec = StringValue.FromString, StringValue.SerializeToString
    methods = {
        "Greet": grpc.unary_unary_rpc_method_handler(greet, *codec),
        "Spell": grpc.unary_stream_rpc_method_handler(spell, *codec),
    }
    # Health checks take a thread too, so there are more than the calls that are expected at once.
    server = grpc.server(
        ThreadPoolExecutor(max_workers=64),
        handlers=[grpc.method_handlers_generic_handler("example.Greeter", methods)],
    )
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    host, port = os.environ["HOST"], os.environ["GRPC_PORT"]
    server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    server.start()
    signal.signal(signal.SIGTERM, lambda *_: server.stop(grace=10))
    server.wait_for_termination()


if __name__ == "__main__":
    main()
