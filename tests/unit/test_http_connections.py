import asyncio
import socket

import pytest
import uvicorn

from broker_sched.web import connections


@pytest.mark.parametrize(
    ("sent", "is_answered"),
    [
        (b"", False),
        (b"GET / HTTP/1.1\r\nHo", False),
        (b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n\r\nhalf", False),
        (b"GET / HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n", True),
    ],
)
def test_only_the_reading_of_a_request_has_a_deadline(monkeypatch, sent, is_answered):
    monkeypatch.setattr(connections, "READ_SECONDS", 0.2)

    async def slow_app(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        await asyncio.sleep(0.3)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    async def main():
        config = uvicorn.Config(
            slow_app, http=connections.GuardedProtocol, lifespan="off", ws="none", log_config=None
        )
        server = uvicorn.Server(config)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(sent)
            serving = asyncio.create_task(server.serve([listener]))
            try:
                return await asyncio.wait_for(reader.read(), 30)
            finally:
                writer.close()
                server.should_exit = True
                await serving

    assert (b" 200 " in asyncio.run(main())) == is_answered
