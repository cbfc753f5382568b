"""`kvgrove demo`: starts a server that keeps nothing, and sends it traffic until it is stopped."""

import asyncio
import os
import re
import secrets
import signal
import sys
import tempfile
from contextlib import suppress

import click
import httpx

from kvgrove.cli.demo_traffic import HABITS, POOL_TOKENS, DemoError, DemoTraffic

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@click.command()
@click.argument("model", default=_MODEL)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8000, show_default=True, help="The port; 0 picks a free one.")
def demo(model: str, host: str, port: int) -> None:
    """Serve a small model to example tenants that compete for a small cache.

    It prints the console's address and key. Ctrl-C stops it, and nothing is kept. KVGROVE_*
    variables are ignored, so it cannot touch a real database.
    """
    with tempfile.TemporaryDirectory(prefix="kvgrove-demo-") as folder:
        flags = ["--host", host, "--port", str(port), "--data-dir", folder]
        flags += ["--kv-cache-tokens", str(POOL_TOKENS), "--drain-seconds", "1"]
        try:
            asyncio.run(_run([sys.executable, "-m", "kvgrove", "serve", "--model", model, *flags]))
        except DemoError as error:
            raise click.ClickException(str(error)) from None


async def _run(command: list[str]) -> None:
    admin_key = f"demo-{secrets.token_hex(12)}"
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("KVGROVE_")}
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # In a group of its own it hears no Ctrl-C, and so outlasts the traffic.
    server = await asyncio.create_subprocess_exec(
        *command,
        env={**inherited, "KVGROVE_ADMIN_KEY": admin_key},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    assert server.stdout is not None
    showing = asyncio.create_task(_show(server.stdout, admin_key))
    stopped = asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([showing, stopped], return_when=asyncio.FIRST_COMPLETED)
        if not stop.is_set():
            showing.result()
    finally:
        showing.cancel()
        await asyncio.gather(showing, return_exceptions=True)
        with suppress(ProcessLookupError):
            server.terminate()
        await server.communicate()
    click.echo("Stopped. Nothing was kept.")


async def _show(output: asyncio.StreamReader, admin_key: str) -> None:
    """Runs until it is cancelled, or raises `DemoError`."""
    url = await _ready_url(output)
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        traffic = await DemoTraffic.onboard(http, admin_key)
        click.echo(f"\nConsole:    {url}/console\nAdmin key:  {admin_key}\n")
        for name, habit in HABITS.items():
            click.echo(f"  {name:15}{habit}")
        click.echo("\nIn half a minute the pool is full and one of them suffers. Ctrl-C stops it.")
        await traffic.run()


async def _ready_url(output: asyncio.StreamReader) -> str:
    async for raw in output:
        line = raw.decode(errors="replace")
        if ready := re.match(r"Ready at (\S+)/v1", line):
            return ready[1]
        # That key goes with the folder, and the address is shown once there is something to see.
        if not line.startswith(("Made the master key", "Console:")):
            click.echo(line, nl=False)
    raise DemoError("The server did not start.")
