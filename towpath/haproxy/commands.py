"""Admin commands that change a layout, each with the reply that means success."""

import re
from dataclasses import dataclass

from towpath.config.units import split_address
from towpath.haproxy.layout import REQUEUE, UNLIMITED, Server, ServerState
from towpath.wire.proxy import ProxyError

# HAProxy closes half of the unused connections after each purge delay, and needs a few delays to
# see that one is unused. With these delays the last is closed within 2 s, which is before a
# replica's own keep-alive timeout could close it under a request.
POOLING = {
    "http": "pool-max-conn -1 pool-purge-delay 150ms",
    "grpc": "pool-max-conn -1 pool-purge-delay 500ms",
}

# This option gives each request its own connection, which a local hop over HTTP/2 needs. A request
# that joins a connection whose PROXY header is still unsent stalls it for good, and a held request
# with a large body blocks the others. global.cfg.j2 sets the keyword, which `pool_naming` explains.
OWN_CONNECTION = '"$POOL_KEYWORD" uuid'

NODE_PEM, CA_PEM = "node.pem", "ca.pem"
# Connections with TLS are kept for longer, since the other side is a proxy too.
MUTUAL_TLS = (
    f"ssl crt {NODE_PEM} ca-file {CA_PEM} verify required pool-max-conn -1 pool-purge-delay 5s"
)

_WORD = re.compile(r'[\w.:/|,~@+=%*"\[\]-]{1,8000}', re.ASCII)
_NAME = re.compile(r"[\w.:-]{1,200}", re.ASCII)


def word(text: str, pattern: re.Pattern[str] = _WORD) -> str:
    """Return the text if it has no character that is special in a command or map file."""
    if not pattern.fullmatch(text):
        raise ProxyError(
            f"{text[:80]!r} has characters that cannot be given to HAProxy; "
            "run the same Towpath release on the controller and this node."
        )
    return text


def name(text: str) -> str:
    """Like `word`, for text that must also be safe in the config file."""
    return word(text, _NAME)


@dataclass(frozen=True)
class Command:
    line: str
    success: str = ""
    """A regular expression that the whole reply matches if the command worked."""

    def succeeded(self, reply: str) -> bool:
        return re.fullmatch(self.success, reply, re.DOTALL) is not None


# After this command, no request is still acting on a map entry that it read before it. A thread
# looks up a request's route and picks its server without a pause, and `del server` waits for every
# thread to pause, even if the server does not exist.
BARRIER = Command("del server pages/barrier", r".*No such server.*")


def put_entry(map_name: str, key: str, value: str, *, exists: bool) -> Command:
    return Command(f"{'set' if exists else 'add'} map {map_name} {word(key)} {word(value)}")


def delete_entry(map_name: str, key: str) -> Command:
    # A key that someone else added may have any characters.
    return Command(f"del map {map_name} " + re.sub(r"([\\ ;<])", r"\\\1", key))


def pool_naming(major_version: int) -> str:
    """The server option that names the pool of idle connections that a try may draw from.

    HAProxy evaluates the expression at every try. From `txn.pool` = 0 it gives 1, the shared pool.
    At a retry it gives a random number, so the retry gets a new connection and not a second stale
    one. Without `txn.pool` it gives no name. HAProxy 2 lacks the keyword, but keeps connections
    apart by `sni`, even without TLS.
    """
    keyword = "pool-conn-name" if major_version >= 3 else "sni"
    return f"{keyword} rand,mul(txn.pool),mod(2147483647),or(1),set-var(txn.pool)"


def health_checks(server: Server, observe: str = "layer4") -> str:
    """The options that take a server out of use at its first failed connection, until it accepts
    one again. Without them a dead server has the fewest requests, and so attracts them all."""
    return (
        f"check inter {'1s' if server.polled else '1h'} fastinter 100ms downinter 500ms "
        f"rise 1 fall 1 observe {observe} error-limit 1 on-error mark-down"
    )


def add_server(path: str, server: Server, major_version: int, *, checked: bool) -> list[Command]:
    """An added server inherits nothing from `default-server`, so every option is repeated here."""
    options = f"{POOLING['http']} {pool_naming(major_version)}"
    if server.way and server.has_tls:
        options = f"{MUTUAL_TLS} sni str({name(server.way.tls_name)})"
    elif server.fresh:
        options = "pool-max-conn 0"
    limits = f"minconn {server.maxconn} maxconn {server.maxconn}"
    line = f"add server {path} {server.connects_to} {limits} {options}"
    registered = r".*New server registered.*"
    if not checked:
        return [Command(line, registered)]
    return [
        Command(f"{line} {health_checks(server)}", registered),
        Command(f"enable health {path}"),
    ]


def delete_server(path: str) -> Command:
    return Command(f"del server {path}", r".*Server deleted.*")


def set_address(path: str, address: str) -> Command:
    ip, port = split_address(address)
    return Command(
        f"set server {path} addr {ip} port {port}", r"|.*(changed|no need to change|nothing).*"
    )


def set_maxconn(path: str, maxconn: int) -> Command:
    return Command(f"set maxconn server {path} {maxconn}")


def enable(path: str, maxconn: int) -> list[Command]:
    """Put a server into service, within its limit.

    A server that becomes ready takes queued requests without counting them against its
    `maxconn`. With no weight it takes none, and setting its `maxconn` then takes them properly.
    """
    return [
        Command(f"set server {path} weight 0"),
        set_state(path, "ready"),
        Command(f"set server {path} health up"),
        Command(f"set server {path} weight 1"),
        set_maxconn(path, maxconn),
    ]


def requeue(backend: str) -> Command:
    """Move a backend's queue to its backup server. Nothing happens while another server is up."""
    return Command(f"set maxconn server {backend}/{REQUEUE} {UNLIMITED}", r".*")


def set_state(path: str, state: ServerState) -> Command:
    """A weight of 0 stands in for `drain`, which from HAProxy 2.8 on can fail the whole queue."""
    return Command(f"set server {path} " + ("weight 0" if state == "drain" else f"state {state}"))
