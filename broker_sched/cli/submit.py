"""`broker-sched submit`."""

from typing import IO, Any

import click

from broker_sched.cli import options


@click.command()
@click.argument("task", required=False)
@click.argument("args", nargs=-1)
@click.option(
    "-k", "--kwarg", "pairs", multiple=True, metavar="NAME=VALUE", help="A keyword argument."
)
@click.option("-f", "--file", type=click.File("rb"), help="A job as JSON; - is standard input.")
@click.option("--id", help="The job's id; a new UUID by default.")
@click.option("-q", "--queue", help="The queue; `default` by default.")
@click.option("-p", "--priority", help="1 to 10, low, medium, high or critical.")
@click.option("--timeout", type=float, help="Seconds that an attempt may run.")
@click.option("--max-retries", type=int)
@click.option("--description")
@click.option("-w", "--wait", is_flag=True, help="Print the result; exit with 1 if there is none.")
@options.as_json
def submit(
    task: str | None,
    args: tuple[str, ...],
    pairs: tuple[str, ...],
    file: IO[bytes] | None,
    wait: bool,
    as_json: bool,
    **fields: Any,
) -> None:
    """Submit a job, and print its id.

    \b
    An argument is JSON if it parses as JSON, and text otherwise:
      broker-sched submit mail.send a@example.org -k subject=Hi -k 'cc=["b@example.org"]'
    Write '"123"' for the text 123, and -- before a negative number.
    """
    from broker_sched.cli import output
    from broker_sched.model.job import read_job

    if (task is None) == (file is None):
        raise click.UsageError("give either a TASK or --file")
    client = options.connect()
    fields |= {"args": [_value(arg) for arg in args], "kwargs": dict(map(_pair, pairs)) or None}
    job = read_job(file.read(), client._settings.max_job_size) if file else str(task)
    handle = client.submit(job, **options.given(fields))
    if not wait:
        output.print_json({"id": handle.id}) if as_json else click.echo(output.plain(handle.id))
        return
    click.echo(f"Waiting for job {output.plain(handle.id)}", err=True)
    try:
        result = handle.result()
    finally:
        if as_json:
            output.print_json(client.request("jobs.get", {"id": handle.id}))
    if not as_json:
        output.print_json(result)


def _value(text: str) -> Any:
    from broker_sched.model import codec

    try:
        return codec.decode(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[")):
            raise click.UsageError(
                f'an argument starts like JSON but is none ({error}); for text, put it in "quotes"'
            ) from None
        return text


def _pair(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise click.UsageError("--kwarg takes NAME=VALUE")
    return name.strip(), _value(value)
