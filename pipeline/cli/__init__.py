"""The `prepad` command. Each command imports what it needs when it runs, so that all start quickly."""

import io
import sys
from typing import Any

import click

from pipeline.cli import building, checking, inspecting
from pipeline.errors import PrepadError, printable


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # The data may hold what the terminal's encoding lacks.
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (PrepadError, OSError) as error:
            raise click.ClickException(printable(str(error))) from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="prepad")
def main() -> None:
    """Tokenize, bucket and pad sequence data once, and train from the shards.

    Start with `prepad init FILE...` and `prepad build`. A DATASET is a built folder such as results/intents, its
    bare name, or an s3:// address.
    """


for _command in (
    building.init,
    building.build,
    building.why,
    inspecting.info,
    inspecting.show,
    inspecting.rejects,
    inspecting.report,
    checking.plan,
    checking.verify,
    building.prune,
    building.upload,
):
    main.add_command(_command)
