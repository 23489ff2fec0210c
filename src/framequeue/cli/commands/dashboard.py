"""`framequeue dashboard`"""

from framequeue.cli.commands.options import Data, Url, open_client


def dashboard(url: Url = None, data: Data = None) -> None:
    """Print a link to the dashboard. That of a local service has your rights, so keep it to yourself."""
    address, owner_token = open_client(url, None, data).location
    print(address.rstrip("/") + "/" + (f"#owner={owner_token}" if owner_token else ""))
