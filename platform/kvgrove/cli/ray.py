"""`kvgrove ray`: works on a deployment's workers, with no server."""

import os
from typing import Any

import click

from kvgrove.cli.options import setting_options
from kvgrove.cluster.ray.joining import join
from kvgrove.errors import StartError
from kvgrove.settings import load_settings


@click.group()
def ray() -> None:
    """Stop the workers that run on a Ray cluster."""


@ray.command(params=setting_options(("ray_address", "ray_deployment")))
@click.option("--config", metavar="FILE", help="The server's TOML file of settings.")
def stop(config: str | None, **given: Any) -> None:
    """End a deployment's workers, and free their places. Stop its gateways first."""
    flags = {name: text for name, text in given.items() if text is not None}
    try:
        deployment = join(load_settings(flags, os.environ, config))
    except StartError as error:
        raise click.ClickException(str(error)) from None
    replicas = deployment.replicas()
    if gateways := max(deployment.gateways(replicas).values(), default=0):
        raise click.ClickException(
            f"The deployment {deployment.name!r} still has gateways ({gateways}), which would "
            "start its workers again. Stop them first. One that was killed counts for 10 s."
        )
    for replica in replicas:
        deployment.remove(replica)
        click.echo(f"Stopped {replica}")
    if not replicas:
        click.echo(f"The deployment {deployment.name!r} has no workers.")
