"""``wsqueue publish``: one message from the command line, or a file of JSON Lines."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import click
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from wsqueue.cli import connect, fields, output
from wsqueue.cli.group import CommandError
from wsqueue.core import checks
from wsqueue.messaging import Message, codec
from wsqueue.messaging.message import check_key
from wsqueue.monitoring.formatting import counted

_PROGRESS_LINES = 100_000  # between two reports to a log


@click.command(context_settings={"show_default": True})
@click.argument("type")
@click.argument("payload", required=False)
@click.option("-q", "--queue", default="default", metavar="NAME", help="The queue.")
@click.option("--stream", metavar="NAME", help="A stream, instead of a queue.")
@click.option("-f", "--file", type=click.File("rb"), help="Publish each line of this JSON Lines file; - is stdin.")
@click.option("--encoding", default="utf-8", metavar="NAME", help="The file's.")
@click.option("--key", help="Messages with one key are handled in order.")
@click.option("--key-field", metavar="PATH", help="Take the key from this field of each payload, as in customer.id.")
@click.option("--dedupe-id", help="Do not publish if the queue has lately seen this id.")
@click.option("--dedupe-field", metavar="PATH", help="Take that id from this field of each payload.")
@click.option("--tenant", help="The tenants of a queue take turns.")
@click.option("--priority", default=0, help="A lower number goes first.")
@click.option("--schema-version", default=1, help="The version of the payload's shape.")
@click.option("--metadata", metavar="JSON", default="{}", help="An object that travels beside the payload.")
@click.option("--delay", type=float, metavar="SECONDS", help="Keep it from consumers for so long.")
def publish(
    type: str,
    payload: str | None,
    queue: str,
    stream: str | None,
    file: BinaryIO | None,
    encoding: str,
    key_field: str | None,
    dedupe_field: str | None,
    metadata: str,
    delay: float | None,
    **options: Any,
) -> None:
    """Publish the JSON value PAYLOAD, or a file of them.

    A file is published whole or not at all, once its end has been read.
    """
    if (payload is None) == (file is None):
        raise click.UsageError("Give either PAYLOAD or --file. `--file -` reads standard input.")
    connect.refuse_queue_with(stream)
    if stream is not None and delay is not None:
        raise click.UsageError("A stream takes no --delay.")
    if options["key"] is not None and key_field is not None:
        raise click.UsageError("Give either --key or --key-field, not both.")
    if options["dedupe_id"] is not None and (file is not None or dedupe_field is not None):
        raise click.UsageError("--dedupe-id is for one PAYLOAD. For a file, use --dedupe-field.")
    options["metadata"] = codec.parse(metadata, "the value of --metadata")
    if not isinstance(options["metadata"], dict):
        raise click.UsageError("--metadata must be a JSON object.")
    Message(type, None, **options)  # so that a wrong option is not blamed on the first line
    checks.name("queue", queue)

    def make(text: str) -> Message:
        message = Message.from_json(type, text, **options)
        message.key = _required(message, key_field) or message.key
        message.dedupe_id = _required(message, dedupe_field) or message.dedupe_id
        return message

    lines = None if file is None else _Lines(file, encoding, make)
    messages = [make(payload or "")] if lines is None else lines
    broker = connect.broker()
    target = None if stream is None else connect.stream(broker, stream)
    with broker.transaction():  # otherwise a Flask app's broker could join a session that nobody commits
        stored = target.publish_many(messages) if target else broker.publish_many(messages, queue=queue, delay=delay)
    duplicates = (1 if lines is None else lines.count) - stored
    skipped = f", and skipped {counted(duplicates, 'duplicate')}" if duplicates else ""
    output.say(f"Published {counted(stored, 'message')} to {f'the stream {stream}' if target else queue}{skipped}.")


def _required(message: Message, path: str | None) -> str | None:
    if path is None:
        return None
    if (value := fields.pick(message.payload, path)) is None:
        raise ValueError(f"the field {path!r} is missing or null")
    try:
        return check_key(f"the field {path!r}", value)
    except TypeError:
        raise ValueError(f"the field {path!r} must be a string or a whole number") from None


class _Lines:
    """The messages of a JSON Lines file, read as they are needed. Shows how far it has come."""

    def __init__(self, file: BinaryIO, encoding: str, make: Callable[[str], Message]):
        self.count = 0
        self._file = file
        self._encoding = encoding
        self._make = make
        try:
            # Undecodable bytes are let through, to be refused with the number of their line.
            self._text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        except LookupError:
            raise click.UsageError(f"--encoding: {encoding!r} is not a text encoding.") from None

    def __iter__(self) -> Iterator[Message]:
        console = output.console(stderr=True)
        columns = "{task.fields[lines]:,} lines", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            size = self._size()
            task = progress.add_task("", total=size, lines=0)
            for number, line in enumerate(iter(lambda: self._text.readline(codec.MAX_BYTES + 2), ""), 1):
                if text := line.strip(" \t\n\ufeff"):
                    yield self._message(number, text, whole=line.endswith("\n") or len(line) <= codec.MAX_BYTES)
                    self.count += 1
                if number % 1000 == 0:
                    progress.update(task, lines=number, completed=self._file.tell() if size else 0)
                    if number % _PROGRESS_LINES == 0 and not console.is_terminal:
                        console.print(f"{number:,} lines read")

    def _size(self) -> int | None:
        try:
            return os.fstat(self._file.fileno()).st_size if self._file.seekable() else None
        except io.UnsupportedOperation:
            return None

    def _message(self, number: int, text: str, whole: bool) -> Message:
        try:
            if not whole:
                raise ValueError(f"it is longer than {codec.MAX_BYTES >> 20} MiB")
            if "\0" in text or codec.size(text) is None:
                raise ValueError(f"it is not {self._encoding} text; name the file's encoding with --encoding")
            return self._make(text)
        except ValueError as error:
            # The JSON parser was given only this line, so its "line 1" would mislead.
            problem = str(error).replace(": line 1 column", " at column").partition(" (char ")[0]
            if "not valid JSON" in problem and text.endswith(("[", "{", ",")):
                problem += "; each line must be one whole value, as `jq -c '.[]'` makes them of an array"
            raise CommandError(f"line {number}: {problem}. Nothing was published") from None
