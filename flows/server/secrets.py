"""Keys kept in Prefect Secret blocks."""

from baguan.flows.server import internals
from baguan.storage.errors import BaguanError


def load_secret(name: str) -> dict[str, str]:
    """A Secret holds a bare key, or JSON with `key` and perhaps `url` and `email`."""
    # Imported here, since only a source with a `secret` makes `plan` or `forecast` need Prefect.
    from prefect.blocks.system import Secret

    from baguan.flows.server.connection import prefect_server

    with prefect_server():
        try:
            value = internals.load_block(Secret, name).get()
        except ValueError:
            # The name is left out, in case the key itself was written where its name belongs.
            raise BaguanError(
                "Prefect has no Secret block of the name that the source's `secret` gives. Create it in the UI "
                "under Blocks, or remove `secret` to use the client's usual file."
            ) from None
    return {str(k): str(v) for k, v in value.items()} if isinstance(value, dict) else {"key": str(value)}
