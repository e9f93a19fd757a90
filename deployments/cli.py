"""The `rayloom` command. It imports Ray late, because Ray reads its environment on import."""

import argparse
import os
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from bench import BenchError
from bench import commands as bench
from bench.flags import add_commands
from deployments import chat
from deployments.batch import command as batch
from deployments.config import Config
from deployments.from_vllm.parser import FlagParser, ServeParser, spellings_of
from deployments.from_vllm.settings import json_or_text, takes_json_object
from deployments.garbage import collection_paused
from deployments.local.launch import local_configs, prepared
from deployments.local.listener import Listener
from deployments.local.supervisor import supervise
from engine.config import EngineConfig, StartupError


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rayloom")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=_command_parser)  # type: ignore[call-overload]
    add_commands(commands.add_parser("bench", help="measure any OpenAI-compatible server"))
    chat.add_flags(commands.add_parser("chat", help="chat with a running server"))
    serve = commands.add_parser(
        "serve",
        help="serve a model on this machine",
        epilog="A flag of `vllm serve` is taken too, unless it asks for what Rayloom lacks.",
        takes_config=True,
    )
    for command in (parser, serve):
        command.add_argument("-v", "--version", action="version", version=version("rayloom"))
    serve.add_argument(
        "model", metavar="MODEL", nargs="?", help=Config.model_fields["model"].description
    )
    _add_config_flags(serve, Listener)
    # A --config file that was written for `serve` may say where to listen, and these do not.
    serves_none: dict[str, Any] = {"takes_config": True, "skipped_in_file": Listener.model_fields}
    run_batch = commands.add_parser(
        "run-batch",
        help="answer a file of requests in OpenAI's batch format",
        epilog="Run the same command again to go on after Ctrl-C or a kill.",
        **serves_none,
    )
    run_batch.add_argument("model", metavar="MODEL", nargs="?", help="The model to start.")
    batch.add_flags(run_batch)
    for command in (serve, run_batch):
        command.add_argument("--models", metavar="JSON", help="In place of MODEL: a list of them.")
        _add_config_flags(command, Config)
    check = commands.add_parser(
        "check",
        help="check the driver, the kernels and whole steps on this machine",
        **serves_none,
    )
    check.add_argument(
        "model", metavar="MODEL", nargs="?", help="Default: a built-in one with random weights."
    )
    check.add_argument(
        "--report", metavar="FILE", type=Path, help="Also write all that it finds here, as JSON."
    )
    _add_config_flags(check, EngineConfig)
    return parser


def _command_parser(takes_config: bool = False, **options: Any) -> argparse.ArgumentParser:
    return (ServeParser if takes_config else FlagParser)(**options)


def _add_config_flags(command: argparse.ArgumentParser, keys: type[BaseModel]) -> None:
    for name, field in keys.model_fields.items():
        if field.is_required():
            continue
        flags = spellings_of(name)
        default = "" if field.default in (None, [], {}) else f" Default: {field.default}."
        text = f"{field.description}{default}"
        if name == "hf_token":  # In vLLM it takes a token too, which is refused by name.
            command.add_argument(*flags, nargs="?", const=True, metavar="BOOL", help=text)
        elif field.annotation is bool:
            command.add_argument(*flags, action=argparse.BooleanOptionalAction, help=text)
        elif list in map(get_origin, (field.annotation, *get_args(field.annotation))):
            command.add_argument(*flags, nargs="+", metavar="VALUE", help=text)
        elif takes_json_object(name, field):
            command.add_argument(*flags, metavar="JSON", help=text)
        elif get_origin(field.annotation) is Literal:
            choices = get_args(field.annotation)
            # These are not argparse's `choices`, which would refuse vLLM's names for them.
            listed = f"{{{','.join(map(str, choices))}}}"
            command.add_argument(*flags, type=json_or_text, metavar=listed, help=text)
        else:
            command.add_argument(*flags, metavar="VALUE", help=text)


def main() -> None:
    options = make_parser().parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    name = vars(options).pop("command")
    if name == "serve":
        _serve(vars(options))
        return
    try:
        command = {"chat": chat.chat, "check": _check, "run-batch": batch.run_batch}.get(name)
        command = command or getattr(bench, options.action)
        sys.exit(command(options))
    except (BenchError, OSError, StartupError) as error:
        sys.exit(f"rayloom: {error}")
    except KeyboardInterrupt:
        sys.exit(bench.INTERRUPTED)


def _check(options: argparse.Namespace) -> int:
    settings = vars(options)
    report_file = settings.pop("report", None)
    config = Config.parse({"model": "built-in"} | settings)
    with collection_paused():
        from deployments.model_card import read_model
        from engine.check.command import check

    has_model = "model" in settings
    card = read_model(config)[0] if has_model else None
    if card and card.embedding:
        raise StartupError("`rayloom check` takes a model that generates text, or none")
    status = check(config, card.vision if card else None, not has_model, report_file)
    if config.tensor_parallel_size > 1:
        # On Python's own way out, NCCL would wait for ranks that are gone.
        sys.stdout.flush()
        os._exit(status)
    return status


def _serve(settings: dict[str, Any]) -> None:
    try:
        if not settings.keys() & {"model", "models"}:
            raise StartupError("name a model, as in `rayloom serve MODEL`")
        configs = local_configs(Listener.other_than_its_own(settings))
        with prepared(configs, Listener.parse(settings)) as (drive, server_folder, _):
            sys.exit(supervise(drive, server_folder))
    except StartupError as error:
        sys.exit(f"rayloom: {error}")
    except KeyboardInterrupt:
        pass
