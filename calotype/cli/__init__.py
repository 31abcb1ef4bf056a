"""The `calotype` command. Each subcommand is a module with `add_arguments` and `run`, which imports what it needs."""

import importlib
import logging
import os
import sys
from collections.abc import Sequence

from calotype import __version__
from calotype.cli.parser import Parser
from calotype.errors import CalotypeError
from calotype.logs import one_line

COMMANDS = {
    "generate": "make pictures, video or audio from prompts",
    "serve": "keep an engine running for other programs, optionally over HTTP",
    "doctor": "check this machine or, given a model, show how it would fit a GPU without downloading it",
    "bench": "time fixed workloads beside diffusers",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = Parser(
        prog="calotype",
        description="An inference engine for diffusion transformers.",
        epilog='Try: calotype generate demo "a red circle on a blue background"',
    )
    parser.add_argument("--version", action="version", version=f"calotype {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if arguments[:1] == [name]:
            return _run(name, command, arguments[1:])
    parser.parse_args(arguments or ["--help"])
    return parser.error("the command comes first")


def _run(name: str, parser: Parser, arguments: Sequence[str]) -> int:
    module = importlib.import_module(f"calotype.cli.{name}")
    module.add_arguments(parser)
    logging.basicConfig(format="calotype: %(message)s")
    try:
        return module.run(parser.parse_command(arguments))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CalotypeError, OSError) as error:
        print("calotype: error:", one_line(" ".join(str(error).split())), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("calotype: interrupted", file=sys.stderr)
        return 130
