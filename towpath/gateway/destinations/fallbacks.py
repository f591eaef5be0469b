"""The models that a request may try, in order."""

from collections.abc import Iterator

from towpath.gateway.files import Config
from towpath.gateway.request import may_use
from towpath.wire.gateway import KeyGrant


def fallbacks_of(config: Config, grant: KeyGrant, asked: str) -> list[str]:
    """Each fallback is followed by its own. A key cannot reach a model through one that it may not
    use either."""

    def after(model: str) -> Iterator[str]:
        for name in config.app_of(model).fallback:
            if name not in seen and name in config.models and may_use(grant, name):
                seen.add(name)
                yield name
                yield from after(name)

    seen = {asked}
    return list(after(asked))
