"""What is hidden in a text, and what is left."""

import time

import pytest

from broker_sched.model.masking import has_hidden_secret, mask, mask_text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("to postgres://app:pw@db/shop now", "to postgres://app:***@db/shop now"),
        ("GET https://a.test/?api_key=k1&page=2", "GET https://a.test/?api_key=***&page=2"),
        ("sent Authorization: Bearer abc\nand got 401", "sent Authorization: ***\nand got 401"),
        ("b'Cookie: a=1; b=2\\r\\nHost: h'", "b'Cookie: ***\\r\\nHost: h'"),
        ("X-Auth-Token: abc is old", "X-Auth-Token: *** is old"),
        ("refused bearer eyJhbGciOi9.x-y", "refused bearer ***"),
        ("host=db password=pw user=app", "host=db password=*** user=app"),
        ("AWS_SECRET_ACCESS_KEY=a/b+c", "AWS_SECRET_ACCESS_KEY=***"),
        ("Login(user='a', password='two words')", "Login(user='a', password='***')"),
        ("{'api_key': 'it\\'s', 'n': 1}", "{'api_key': '***', 'n': 1}"),
        ('{"Token":"a\\"b","n":"c"}', '{"Token":"***","n":"c"}'),
        ('"{\\"token\\": \\"a b\\", \\"n\\": 1}"', '"{\\"token\\": \\"***\\", \\"n\\": 1}"'),
        ("İİ PASSWORD = 'pw' here", "İİ PASSWORD = '***' here"),
        ("sent Authorization=Bearer abc twice", "sent Authorization=*** twice"),
        ("[(b'authorization', b'Basic YTpi')]", "[(b'authorization', b'***')]"),
        ('Cookie: theme="dark"; session=abc', "Cookie: ***"),
        ('["Cookie: id=YQ==", "Host: h"]', '["Cookie: ***", "Host: h"]'),
        ("['dump', '--password', 'a b', '-v']", "['dump', '--password', '***', '-v']"),
        ("dump --api-key k1 -v", "dump --api-key *** -v"),
        ("<Password>a b</Password>", "<Password>***</Password>"),
        ("{'Authorization': ['Basic YTpi']}", "{'Authorization': ['***']}"),
        ('{"password": 1234, "n": 1}', '{"password": ***, "n": 1}'),
        ('{"password": "cut off here', '{"password": "***'),
        ("password: x", "password: ***"),
        ("login with Password: a,b failed", "login with Password: *** failed"),
        ("db:\n  dbPassword: pw\n  port: 1", "db:\n  dbPassword: ***\n  port: 1"),
        ("b'password: pw\\nport: 1'", "b'password: ***\\nport: 1'"),
        ("{secret: 'two words', n: 1}", "{secret: '***', n: 1}"),
        ("{token: abc, SECRET_KEY: def}", "{token: ***, SECRET_KEY: ***}"),
        ("token: abc user: ann", "token: *** user: ann"),
        ("accessToken: ghp_a1b2c3 was refused", "accessToken: *** was refused"),
        ("amqp://app:a/b+c@mq:5672/shop", "amqp://app:***@mq:5672/shop"),
        ("redis://:/a/b@c@cache/0", "redis://:***@cache/0"),
        ("s3://ann@a.test:12a/b@store", "s3://ann@a.test:***@store"),
        ("amqp://a:5672,amqp://app:a/b@b", "amqp://a:5672,amqp://app:***@b"),
        ("https://app:pw@a.test/users/@ann", "https://app:***@a.test/users/@ann"),
    ],
)
def test_a_secret_is_hidden_and_its_surroundings_stay(text, shown):
    assert mask_text(text) == mask_text(shown) == shown
    assert has_hidden_secret({"note": [shown]})


@pytest.mark.parametrize(
    "text",
    [
        "InvalidToken: it has expired",
        "KeyError: 'password'",
        "token = read_token(path)",
        "if token==other:",
        "max_tokens=500",
        "token_count=5",
        '{"token_count": 5}',
        "dump --no-password --verbose",
        "http://host:8080?email=a@b.test",
        "the bearer of bad news",
        "Connection(password='')",
        "InvalidToken: expired",
        "InvalidPassword: password authentication failed",
        "cannot refresh the token: connection refused",
        "def login(password: str, token: bytes | None):",
        "if not password:\n    return",
        'getpass("Password: ")',
        "max_tokens: 500",
        "https://a.test:8443/users/@ann",
        "http://[::1]:8080/users/@ann",
    ],
)
def test_an_ordinary_text_stays(text):
    assert mask_text(text) == text
    assert not has_hidden_secret(f"***Note*** {text}")


@pytest.mark.parametrize(
    "value", ["Basic configuration", "basic HOUSEKEEPING", "Basic set-up-2024.", "Basic Accounting"]
)
def test_a_phrase_is_not_taken_for_credentials(value):
    assert mask({"title": value}) == {"title": value}


@pytest.mark.parametrize(
    "value",
    ["Basic YWRtaW46c2VjcmV0", "Basic ann:letmein", "Bearer opensesame", "Authorization: Basic a"],
)
def test_whole_credentials_are_hidden(value):
    assert mask([value]) == ["***"]


@pytest.mark.parametrize("part", ["://a:/", "token: a b ", "password:", ",", " ", "a-", "a", "\\"])
def test_a_long_text_takes_no_quadratic_time(part):
    began = time.process_time()
    for start in ("token: ", "a://b:", "Basic "):
        mask(start + part * (50_000 // len(part)) + "% a")
    assert time.process_time() - began < 2
