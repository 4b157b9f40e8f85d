import asyncio
import contextlib
import socket

from broker_sched.builtin.http.calls import Caller


async def cancel_call_after(caller, port, iterations):
    call = asyncio.create_task(caller.call("id", f"http://127.0.0.1:{port}"))
    for _ in range(iterations):
        await asyncio.sleep(0)
    call.cancel()
    await asyncio.wait([call])


def read_until_closed(listener):
    """What the one connection carried, or None if there was none. It raises if that stays open."""
    try:
        connection, _ = listener.accept()
    except BlockingIOError:
        return None
    connection.settimeout(10)
    with connection, connection.makefile("rb") as stream, contextlib.suppress(ConnectionError):
        return stream.read()
    return b""


def test_a_call_closes_its_connection_at_whichever_await_it_is_cancelled():
    async def cancel_ever_later():
        async with contextlib.aclosing(Caller(["127.0.0.1"])) as caller:
            for iterations in range(1000):
                with socket.create_server(("127.0.0.1", 0)) as listener:
                    listener.setblocking(False)
                    await cancel_call_after(caller, listener.getsockname()[1], iterations)
                    if request := await asyncio.to_thread(read_until_closed, listener):
                        return request
        return b""

    assert asyncio.run(cancel_ever_later()).startswith(b"GET /")
