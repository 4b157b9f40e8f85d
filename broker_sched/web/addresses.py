"""Addresses within the site. All that we send are relative, so a proxy can add any prefix."""

from urllib.parse import quote

from starlette.requests import Request


def here(request: Request) -> str:
    """The request's own address, from the site's root."""
    query = request.scope["query_string"].decode("latin-1")
    return quote(request.scope["path"]) + (f"?{query}" if query else "")


def relative(request: Request, target: str) -> str:
    """An address from the site's root, as seen from the request's. It cannot name another site."""
    path: bytes = request.scope["raw_path"]
    is_plain = target.startswith("/") and target.isprintable() and target[1:2] not in ("/", "\\")
    return ("../" * (path.count(b"/") - 1) or "./") + (target[1:] if is_plain else "")
