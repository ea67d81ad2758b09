"""A container's health check: exit with 0 if the server on the default data folder is ready."""

import http.client
import json
import ssl
import sys
from urllib.parse import urlsplit

from tensorloft._core.discovery import CONNECTION_FILE, default_data_folder


def main() -> None:
    try:
        url = urlsplit(json.loads((default_data_folder() / CONNECTION_FILE).read_bytes())["http"])
        connection = http.client.HTTPConnection(url.netloc, timeout=5)
        if url.scheme == "https":
            # The certificate names the public host, and nothing secret is sent.
            anyone = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            anyone.check_hostname, anyone.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(url.netloc, timeout=5, context=anyone)
        connection.request("GET", "/readyz")
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(response.read().decode())
    except OSError as error:
        sys.exit(f"The server is unreachable: {error}")


if __name__ == "__main__":
    main()
