"""Getting calls and bytes to and from the server: connection, retries, paging and lanes."""
