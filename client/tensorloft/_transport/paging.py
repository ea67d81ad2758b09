"""Reading a paged listing."""

from collections.abc import Callable, Iterator
from typing import Any, Final

PAGE_SIZE: Final = 1000


def pages(call: Callable[[Any], Any], request: Any) -> Iterator[Any]:
    """Yield every response of a paged RPC."""
    while True:
        response = call(request)
        yield response
        if not response.next_page_token:
            return
        request.page_token = response.next_page_token


def items(call: Callable[[Any], Any], request: Any, field: str) -> Iterator[Any]:
    """Yield the repeated `field` of every page. Pages are large unless the request says."""
    request.page_size = request.page_size or PAGE_SIZE
    for page in pages(call, request):
        yield from getattr(page, field)
